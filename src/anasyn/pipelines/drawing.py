"""Pictures behind a trained lens. No formula leads from a chart back to pixels, so we descend."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

STEPS = 40
STEP_SIZES = 0.15, 0.02
"""The first and the last, as shares of the longest change."""


def descend_in_pixels(
    loss: Callable[[Tensor], Tensor], images: Tensor, lengths: Tensor, cost: float, grain: int
) -> Tensor:
    """NCHW images, each changed by at most its length in L2 so that `loss` of them falls.

    A change of that whole length adds `cost` to the loss, and a shorter one less, by its square.
    Strides and maxima speckle a gradient, so it is blurred over `grain` pixels each way.
    """
    with torch.inference_mode(False), torch.enable_grad():
        images, lengths = images.clone(), lengths.clone()[:, None]
        changes = torch.zeros_like(images)
        for step_size in torch.linspace(*STEP_SIZES, STEPS).tolist():
            pictures = (images + changes).clamp(0, 1).requires_grad_()
            (slopes,) = torch.autograd.grad(loss(pictures).sum(), pictures)
            slopes += 2 * cost * changes / (lengths.square() + 1e-12)[..., None, None]
            padded = F.pad(slopes, (grain - 1,) * 4)
            slopes = F.avg_pool2d(F.avg_pool2d(padded, grain, stride=1), grain, stride=1)
            moved = changes.flatten(1) - step_size * lengths * F.normalize(slopes.flatten(1))
            shrink = (lengths / (moved.norm(dim=1, keepdim=True) + 1e-12)).clamp(max=1)
            changes = (shrink * moved).view_as(images)
        return (images + changes).clamp(0, 1)
