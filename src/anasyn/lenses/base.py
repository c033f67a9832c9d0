"""What the atlas asks of a lens."""

from typing import Self

from torch import Tensor, nn

from anasyn.tensors import dot

ROUNDOFF = 2.0**-24
"""Of float32."""


class Lens(nn.Module):
    """Maps flat images (images, pixels) to points (images, dimensions)."""

    def exact(self) -> Self:
        """A float64 copy that provably stretches no distance. It is what defines the model."""
        raise NotImplementedError

    def with_errors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For `exact().float()`: the points, and how far from the exact ones each can lie."""
        raise NotImplementedError

    @property
    def error_growth(self) -> float:
        """How fast the bound of `with_errors` can grow as an image moves."""
        raise NotImplementedError

    @property
    def matrix(self) -> Tensor | None:
        """(pixels, dimensions), by which a change to an image moves its point, if there is one."""
        return None

    def longest_point(self) -> float:
        """Bounds the root of `squared_lengths`, for an exact lens and any image in [0, 1]."""
        raise NotImplementedError

    def squared_lengths(self, images: Tensor, points: Tensor) -> Tensor:
        """Of the points, with whatever the lens leaves out and still counts as error."""
        return dot(points, points)


def sum_error(terms: int) -> float:
    """Bounds the error of a float32 inner product, in any order, over the lengths of its factors.

    Eight more roundoffs cover storing the factors, and a few operations on the result.
    """
    return 1.01 * ROUNDOFF * (terms + 8)
