"""The one PGD (Madry et al. 2018), which both training and evaluation use."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.robustness.norms import Norm
from anasyn.robustness.walks import start_walk

Margin = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From flat images to their margins, below zero where the attack has won, and the gradients."""


class Walked(NamedTuple):
    margins: Tensor
    """The lowest that were seen."""
    points: Tensor
    """Those that have them."""
    last: Tensor
    """Where the last step led. Its margin was not measured."""


def pgd(
    margin: Margin,
    images: Tensor,
    norm: Norm,
    radius: float,
    steps: int,
    *,
    starts: Tensor | None = None,
    threshold: float | None = None,
) -> Walked:
    """Lower each image's margin within `radius`. A model may first cut pixels at a `threshold`."""
    walk, radii = start_walk(norm, images, threshold), images.new_full((len(images),), radius)
    points = best = images if starts is None else starts
    lowest = torch.full_like(radii, torch.inf)
    for step_size in cosine_schedule(steps):
        margins, gradients = margin(points)
        best, lowest = points.where((margins < lowest)[:, None], best), lowest.fmin(margins)
        points = walk.advance(points, gradients, radii, step_size)
    return Walked(lowest, best, points)


def differentiate(margins_of: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    """With its first argument given, this is a `Margin`. Where there is no gradient, it is zero."""
    with torch.enable_grad():
        margins = margins_of(images := images.detach().requires_grad_())
        (gradients,) = torch.autograd.grad(margins.sum() + 0 * images.sum(), images)
    return margins.detach(), gradients.nan_to_num(0, 0, 0)


def cosine_schedule(steps: int) -> Iterator[float]:
    """Step sizes: half a cosine, from 1 to 0.02."""
    return (0.51 + 0.49 * math.cos(math.pi * step / max(1, steps - 1)) for step in range(steps))


def over_best_other(logits: Tensor, class_ids: Tensor) -> Tensor:
    """The logit of each image's class, less the best other."""
    rivals = logits.detach().scatter(1, class_ids[:, None], -torch.inf).argmax(dim=1)
    return logits.gather(1, torch.stack([rivals, class_ids], dim=1)).diff()[:, 0].float()
