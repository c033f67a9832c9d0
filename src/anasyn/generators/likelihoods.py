"""How far a drawing is from an image. Images and drawings are flat, along their last axis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.specs import LikelihoodSpec
from anasyn.tensors import dot


class Fit(NamedTuple):
    errors: Tensor
    drawings: Tensor
    """As they were compared with the targets."""
    slopes: Tensor
    """Half the errors' gradient at the decoder's drawings."""


class Likelihood(nn.Module):
    """Squared error. Drawings are compared with *targets*, which here are the images themselves."""

    is_pixel_distance = True
    """Whether an error's root moves no faster than the image, as the radius estimate needs."""
    threshold: float | None = None
    """The level that a change must cross to have any effect, if there is one."""
    max_threshold = torch.inf
    """An energy that any image can reach without being drawn. Rejection must start below it."""
    planes = 1
    """The parts of a target with which the one drawing is compared."""

    def __init__(self, spec: LikelihoodSpec, shape: Shape) -> None:
        super().__init__()
        self.spec, self.shape, self.drawn = spec, shape, shape

    def targets(self, images: Tensor) -> Tensor:
        return images

    def fit(self, drawings: Tensor, targets: Tensor) -> Fit:
        residuals = drawings - targets
        return Fit(dot(residuals, residuals), drawings, residuals)

    def target_gradient(self, fitted: Tensor, targets: Tensor) -> Tensor:
        """Of the error in the targets, given the drawings that `fit` returned."""
        return 2 * (targets - fitted)

    def first_brightness(self, images: Tensor) -> float:
        """The grey that an untrained decoder should draw."""
        return float(images.mean())

    def standard(self, drawings: Tensor) -> Tensor:
        """A decoder's drawings as they would be fitted to an ordinary target."""
        return drawings

    def sharp(self, drawings: Tensor) -> Tensor:
        """With any smoothing undone. It is linear, and so serves tangents too."""
        return drawings

    def in_pixels(self, drawings: Tensor, images: Tensor) -> Tensor:
        """Fitted drawings, as pictures of these images."""
        return drawings

    def shown(self, drawings: Tensor) -> Tensor:
        """Standard drawings, as pictures (N, channels, height, width)."""
        return torch.unflatten(drawings, -1, self.drawn)

    # A bank keeps standard drawings less a centre, in a subspace. There, an error is split into
    # the target's own part, the drawing's own part, and a score that needs both.

    def bank_centre(self, drawings: Tensor) -> Tensor:
        return drawings.mean(0)

    def bank_target_errors(self, centred: Tensor) -> Tensor:
        """From (targets, planes, pixels) to (targets,)."""
        return dot(centred, centred).sum(1)

    def bank_offsets(self, centred: Tensor, costs: Tensor) -> Tensor:
        return costs + dot(centred, centred)

    def bank_scores(self, products: Tensor, offsets: Tensor) -> Tensor:
        """(..., rows, entries). It overwrites `products` (..., rows * planes, entries)."""
        return products.mul_(-2).add_(offsets)


class Smoothed(Likelihood):
    """|B (x - g)|^2 for a blur B. A few images cannot show all the places where a stroke may lie.

    B is symmetric and its rows sum to at most 1, so it never stretches a distance.
    """

    down: Tensor
    across: Tensor

    def __init__(self, spec: LikelihoodSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        for name, side in {"down": shape.height, "across": shape.width}.items():
            places = torch.arange(side, device="cpu")
            blur = (-((places[:, None] - places) / spec.smoothing).square() / 2).exp()
            blur = (blur / blur.sum(1).max()).lerp(
                places[:, None].eq(places).float(), spec.sharp_share
            )
            self.register_buffer(name, blur, persistent=False)

    def targets(self, images: Tensor) -> Tensor:
        return self._filtered(images, self.down, self.across)

    def fit(self, drawings: Tensor, targets: Tensor) -> Fit:
        errors, smooth, residuals = super().fit(self.targets(drawings), targets)
        return Fit(errors, smooth, self.targets(residuals))

    def standard(self, drawings: Tensor) -> Tensor:
        return self.targets(drawings)

    def sharp(self, drawings: Tensor) -> Tensor:
        return self._filtered(drawings, self.down.inverse(), self.across.inverse())

    def in_pixels(self, drawings: Tensor, images: Tensor) -> Tensor:
        return self.sharp(drawings).clamp(0, 1)

    def shown(self, drawings: Tensor) -> Tensor:
        return super().shown(self.in_pixels(drawings, drawings))

    def _filtered(self, images: Tensor, down: Tensor, across: Tensor) -> Tensor:
        planes = torch.unflatten(images, -1, self.shape)
        return ((planes @ across).mT @ down).mT.flatten(-3)  # each is one large product


class Thresholded(Likelihood):
    """Binary ABS. The step has no useful gradient, so gradients pass straight through."""

    is_pixel_distance = False
    threshold: float = 0.5

    def targets(self, images: Tensor) -> Tensor:
        return (images > self.threshold).to(images.dtype) + (images - images.detach())


class FreeGain(Likelihood):
    """min over a of |t - a g|^2, for a target t without its brightness and at a standard contrast.

    The gain a has a closed form, and may be negative, so polarity costs the search nothing. What a
    faint target lacks of the standard length counts as error, so nothing redraws a blank image.
    """

    is_pixel_distance = False
    TINY = 1e-6
    """Added to a pattern's squared length, so that a flat drawing has a gain of zero."""

    def __init__(self, spec: LikelihoodSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.length = spec.target_length
        self.max_threshold = 0.9 * self.length**2  # a tenth of the target, at least, must be drawn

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
        products = dot(planes, pattern)  # (..., planes)
        gains = (products / (dot(pattern, pattern) + self.TINY))[..., None]
        fitted = gains * pattern  # (..., planes, drawn pixels)
        slopes = (gains * (fitted - planes)).sum(-2)
        return Fit(self.length**2 - dot(gains[..., 0], products), fitted.flatten(-2), slopes)

    def target_gradient(self, fitted: Tensor, targets: Tensor) -> Tensor:
        return -2 * fitted

    def first_brightness(self, images: Tensor) -> float:
        return 0.5

    def standard(self, drawings: Tensor) -> Tensor:
        pattern = drawings - 0.5
        return self.length * pattern / (dot(pattern, pattern)[..., None] + self.TINY).sqrt()

    def in_pixels(self, drawings: Tensor, images: Tensor) -> Tensor:
        lit = self.background(images) + drawings * self._contrast(self.detail(images))
        return lit.clamp(0, 1)

    def shown(self, drawings: Tensor) -> Tensor:
        return super().shown(0.5 + nn.functional.normalize(drawings, p=torch.inf, dim=-1) / 2)

    def bank_centre(self, drawings: Tensor) -> Tensor:
        return torch.zeros_like(drawings[0])  # a gain scales about zero

    def bank_target_errors(self, centred: Tensor) -> Tensor:
        return centred.new_full((len(centred),), self.length**2)

    def bank_offsets(self, centred: Tensor, costs: Tensor) -> Tensor:
        return costs

    def bank_scores(self, products: Tensor, offsets: Tensor) -> Tensor:
        """The best gain takes away the square of the target's part along the drawing."""
        squares = torch.unflatten(products.square_(), -2, (-1, self.planes)).sum(-2)
        return offsets.sub(squares, alpha=self.length**-2)

    def _contrast(self, detail: Tensor) -> Tensor:
        floor = self.spec.noise**2 * self.shape.pixels
        return (dot(detail, detail)[..., None] + floor).sqrt() / self.length


class Photo(FreeGain):
    """One grey drawing with a gain per channel, so that ink and paper may have any colours.

    Shading is free too, and pixels count less towards the edges, which hold other objects.
    """

    down: Tensor
    across: Tensor
    window: Tensor

    def __init__(self, spec: LikelihoodSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.planes, self.drawn = shape.channels, shape._replace(channels=1)
        rows, columns = ((torch.arange(n, device="cpu") + 0.5) / n - 0.5 for n in shape[1:])
        for name, places in {"down": rows, "across": columns}.items():
            spread = max(spec.blur, spec.min_blur / len(places))
            shading = (-((places[:, None] - places) / spread).square() / 2).softmax(dim=1)
            self.register_buffer(name, shading, persistent=False)
        weights = (-(rows[:, None].square() + columns.square()) / (2 * spec.window**2)).exp()
        self.register_buffer("window", weights.flatten().repeat(shape.channels), persistent=False)

    def background(self, images: Tensor) -> Tensor:
        return (self.down @ torch.unflatten(images, -1, self.shape) @ self.across.T).flatten(-3)

    def detail(self, images: Tensor) -> Tensor:
        return self.window * super().detail(images)


def make_likelihood(spec: LikelihoodSpec, shape: Shape) -> Likelihood:
    kinds = {"pixels": Smoothed if spec.smoothing else Likelihood, "gain": FreeGain, "photo": Photo}
    return (Thresholded if spec.binary else kinds[spec.likelihood])(spec, shape)
