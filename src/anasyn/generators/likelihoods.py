"""How far a drawing is from an image. Images and drawings are flat, along their last axis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.tensors import dot

THRESHOLD = 0.5


class Fit(NamedTuple):
    errors: Tensor
    drawings: Tensor
    """As they were compared with the targets."""
    slopes: Tensor
    """Half the errors' gradient at the decoder's drawings."""


class Likelihood(nn.Module):
    """Squared error. Drawings are compared with *targets*, which here are the images themselves."""

    planes = 1
    """The parts of a target with which the one drawing is compared."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = self.drawn = shape

    def targets(self, images: Tensor) -> Tensor:
        return images

    def fit(self, drawings: Tensor, targets: Tensor) -> Fit:
        residuals = drawings - targets
        return Fit(dot(residuals, residuals), drawings, residuals)

    def standard(self, drawings: Tensor) -> Tensor:
        """A decoder's drawings as they would be fitted to an ordinary target."""
        return drawings

    def in_pixels(self, drawings: Tensor, images: Tensor) -> Tensor:
        """Fitted drawings, as pictures of these images."""
        return drawings

    def shown(self, drawings: Tensor) -> Tensor:
        """Standard drawings, as pictures (N, channels, height, width)."""
        return torch.unflatten(drawings, -1, self.drawn)


class Thresholded(Likelihood):
    """Binary ABS. The step has no useful gradient, so gradients pass straight through."""

    def targets(self, images: Tensor) -> Tensor:
        return (images > THRESHOLD).to(images.dtype) + (images - images.detach())


class FreeGain(Likelihood):
    """min over a of |t - a g|^2, for a target t without its brightness and at a standard contrast.

    The gain a has a closed form, and may be negative, so polarity costs the search nothing.
    """

    LENGTH = 10.0
    """Of a target with clear contrast. It puts the energies on the scale of handwriting's."""
    NOISE = 0.002
    """Contrast below this, per pixel, is not amplified. What a target then lacks in length counts
    as error, so that nothing redraws a blank image."""

    def background(self, images: Tensor) -> Tensor:
        """What costs nothing to draw: each channel's mean."""
        channels = torch.unflatten(images, -1, (self.shape.channels, -1))
        return channels.mean(-1, keepdim=True).expand_as(channels).flatten(-2)

    def detail(self, images: Tensor) -> Tensor:
        """The linear part of `targets`."""
        return images - self.background(images)

    def targets(self, images: Tensor) -> Tensor:
        detail = self.detail(images)
        return detail / self._contrast(detail)

    def fit(self, drawings: Tensor, targets: Tensor) -> Fit:
        pattern, planes = drawings[..., None, :] - 0.5, targets.unflatten(-1, (self.planes, -1))
        products = dot(planes, pattern)
        gains = (products / (dot(pattern, pattern) + 1e-6))[..., None]
        fitted = gains * pattern
        slopes = (gains * (fitted - planes)).sum(-2)
        return Fit(self.LENGTH**2 - dot(gains[..., 0], products), fitted.flatten(-2), slopes)

    def standard(self, drawings: Tensor) -> Tensor:
        return self.LENGTH * nn.functional.normalize(drawings - 0.5, dim=-1)

    def in_pixels(self, drawings: Tensor, images: Tensor) -> Tensor:
        lit = self.background(images) + drawings * self._contrast(self.detail(images))
        return lit.clamp(0, 1)

    def shown(self, drawings: Tensor) -> Tensor:
        return super().shown(0.5 + nn.functional.normalize(drawings, p=torch.inf, dim=-1) / 2)

    def _contrast(self, detail: Tensor) -> Tensor:
        floor = self.NOISE**2 * self.shape.pixels
        return (dot(detail, detail)[..., None] + floor).sqrt() / self.LENGTH


class Photo(FreeGain):
    """One grey drawing with a gain per channel, so that ink and paper may have any colours.

    Shading is free too, and pixels count less towards the edges, which hold other objects.
    """

    LEAST_BLUR = 1.5
    """In pixels."""

    down: Tensor
    across: Tensor
    window: Tensor

    def __init__(self, shape: Shape, blur: float = 0.1, window: float = 0.25) -> None:
        """`blur` and `window` are standard deviations, as shares of the image's sides."""
        super().__init__(shape)
        self.planes, self.drawn = shape.channels, shape._replace(channels=1)
        rows, columns = ((torch.arange(side) + 0.5) / side - 0.5 for side in shape[1:])
        for name, places in {"down": rows, "across": columns}.items():
            spread = max(blur, self.LEAST_BLUR / len(places))
            shading = (-((places[:, None] - places) / spread).square() / 2).softmax(dim=1)
            self.register_buffer(name, shading, persistent=False)
        weights = (-(rows[:, None].square() + columns.square()) / (2 * window**2)).exp()
        self.register_buffer("window", weights.flatten().repeat(shape.channels), persistent=False)

    def background(self, images: Tensor) -> Tensor:
        return (self.down @ torch.unflatten(images, -1, self.shape) @ self.across.T).flatten(-3)

    def detail(self, images: Tensor) -> Tensor:
        return self.window * super().detail(images)


def choose_likelihood(name: str | None, shape: Shape, *, binary: bool = False) -> Likelihood:
    if binary:
        return Thresholded(shape)
    return {"pixels": Likelihood, "gain": FreeGain, "photo": Photo}[name or "pixels"](shape)
