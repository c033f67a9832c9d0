"""The four norms. Images and changes are flat, (images, values), and radii are (images,)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.data.images import Shape
from anasyn.tensors import dot


class Norm:
    """A way to measure a change to an image of some shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @property
    def diameter(self) -> float:
        """The radius at which any image can become any other."""
        return float(self.size(torch.ones(1, self.shape.pixels)))

    def size(self, changes: Tensor) -> Tensor:
        raise NotImplementedError

    def project(self, points: Tensor, images: Tensor, radii: Tensor) -> Tensor:
        """The nearest points that lie in [0, 1] and within `radii` of `images`."""
        raise NotImplementedError

    def step(self, gradient: Tensor, radii: Tensor) -> Tensor:
        """A step along `gradient` that is long enough to cross the ball."""
        raise NotImplementedError


class Linf(Norm):
    def size(self, changes: Tensor) -> Tensor:
        return changes.abs().amax(dim=1)

    def project(self, points: Tensor, images: Tensor, radii: Tensor) -> Tensor:
        return points.clamp(images - radii[:, None], images + radii[:, None]).clamp(0, 1)

    def step(self, gradient: Tensor, radii: Tensor) -> Tensor:
        return radii[:, None] * gradient.sign()


class L2(Norm):
    def size(self, changes: Tensor) -> Tensor:
        return dot(changes, changes).sqrt()

    def project(self, points: Tensor, images: Tensor, radii: Tensor) -> Tensor:
        def shrink(lengths: Tensor, amount: Tensor) -> Tensor:
            return lengths * (1 - amount)

        return _shrink_to_fit(self, shrink, points, images, radii)

    def step(self, gradient: Tensor, radii: Tensor) -> Tensor:
        return 2 * radii[:, None] * F.normalize(_rescaled(gradient))


class L1(Norm):
    def size(self, changes: Tensor) -> Tensor:
        return changes.abs().sum(dim=1)

    def project(self, points: Tensor, images: Tensor, radii: Tensor) -> Tensor:
        longest = (points - images).abs().amax(dim=1, keepdim=True)

        def shrink(lengths: Tensor, amount: Tensor) -> Tensor:
            return (lengths - amount * longest).relu_()

        return _shrink_to_fit(self, shrink, points, images, radii)

    def step(self, gradient: Tensor, radii: Tensor) -> Tensor:
        # No pixel moves by more than 1, and the projection keeps only the largest moves.
        return 4 * radii[:, None].clamp(max=1) * _rescaled(gradient)


class L0(Norm):
    """Counts pixels: a change to all three channels of one pixel counts once."""

    def size(self, changes: Tensor) -> Tensor:
        return (self.per_pixel(changes.abs()) > 0).sum(dim=1).to(changes.dtype)

    def project(self, points: Tensor, images: Tensor, radii: Tensor) -> Tensor:
        points = points.clamp(0, 1)
        order = self.per_pixel((points - images).square()).argsort(descending=True, stable=True)
        kept = order.argsort() + 1 <= radii[:, None]
        return points.where(kept.repeat(1, self.shape.channels), images)

    def per_pixel(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, (self.shape.channels, -1)).sum(dim=1)


NORMS: dict[str, type[Norm]] = {"l0": L0, "l1": L1, "l2": L2, "linf": Linf}


def _rescaled(gradient: Tensor) -> Tensor:
    """With a largest entry of 1, however small the gradient has become."""
    return F.normalize(gradient, p=torch.inf, eps=1e-37)


def _shrink_to_fit(
    norm: Norm,
    shrink: Callable[[Tensor, Tensor], Tensor],
    points: Tensor,
    images: Tensor,
    radii: Tensor,
) -> Tensor:
    """The exact projection on ball and box: shrink the change, then clip it, by the least amount
    in [0, 1] that fits. Bisection finds the amount, and errs on the inside.
    """
    changes = points - images
    lengths, room = changes.abs(), torch.where(changes > 0, 1 - images, images)
    amount = torch.ones_like(radii)[:, None]
    for halving in range(1, 15):
        less = amount - 0.5**halving
        fits = norm.size(shrink(lengths, less).minimum(room)) <= radii
        amount = less.where(fits[:, None], amount)
    return (images + shrink(lengths, amount).minimum(room).copysign(changes)).clamp(0, 1)
