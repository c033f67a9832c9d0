"""The likelihoods as linear charts use them. None may change which chart is best.

A decoder's likelihood may rescale an image, but that would void a proof. So under a free gain the
charts pass through zero instead, and each then draws its images at any contrast.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.likelihoods import FreeGain, Photo
from anasyn.lenses.base import Lens
from anasyn.lenses.subspace import Subspace
from anasyn.specs import ChartsSpec
from anasyn.tensors import dot

Axes = Callable[[Tensor], Tensor]
"""From rows of pixels to their leading principal axes, (pixels, dimensions)."""


class Ball(NamedTuple):
    """The images within a radius of each image. Tensors are (images, 1)."""

    radii: Tensor
    lengths: Tensor
    """Of the point at its centre."""
    shortest: Tensor
    """No point in it is computed as shorter."""
    doubts: Tensor
    """The most by which rounding moves a score in it."""


class ChartLikelihood(nn.Module):
    """Squared error in pixels."""

    through_zero = False
    """Whether the charts' centres and offsets stay at zero."""
    max_threshold = torch.inf
    floor = 0.0
    """What is added to a point's squared length before a score is divided by it."""

    def energies(self, scores: Tensor, images: Tensor, points: Tensor, lens: Lens) -> Tensor:
        """Add to the charts' scores (images, classes) the part that all classes share."""
        return scores + lens.squared_lengths(images, points)[:, None]

    def energy_bounds(self, energies: Tensor, offsets: Tensor, ball: Ball) -> tuple[Tensor, Tensor]:
        """The least and the most that the charts' energies can be in the ball (docs/atlas.md)."""
        low, high = _energy_range(energies, offsets, ball.radii)
        return low - ball.doubts, high + ball.doubts

    def subspace(self, sample: Tensor, principal_axes: Axes) -> tuple[Tensor, Tensor]:
        """A point (pixels,) and orthonormal axes (pixels, dimensions) for a sample of images."""
        mean = sample.mean(0)
        return mean, principal_axes(sample - mean)

    def class_distance(self, points: Tensor, in_pixels: Callable[[], float]) -> float:
        """How far apart the classes lie, given a sample's points."""
        return in_pixels()

    def squared_unit(self, points: Tensor, distance: float) -> Tensor | float:
        """For training, the size of a wide margin for each point, given the data's own scale."""
        return distance**2

    def background(self, images: Tensor, lens: Subspace) -> Tensor:
        """(images, pixels): what a drawing is laid on."""
        return lens.mean.expand_as(images)

    def samples(self, centres: Tensor, tangents: Tensor, lens: Subspace) -> Tensor:
        """(charts, pixels): a picture of each chart."""
        return lens.mean + centres @ lens.axes.T


class RelativeChartLikelihood(ChartLikelihood):
    """Errors at a standard contrast, so that one threshold suits dim images and bright ones."""

    through_zero = True
    CONTRAST_SHARE = 0.4
    """All classes meet at zero, and lie about this share of an image's contrast apart."""

    def __init__(self, gain: FreeGain, dimensions: int) -> None:
        super().__init__()
        self.gain, self.max_threshold = gain, gain.max_threshold
        self.floor = gain.spec.noise**2 * dimensions

    def energies(self, scores: Tensor, images: Tensor, points: Tensor, lens: Lens) -> Tensor:
        return self.gain.length**2 * (1 + scores / (dot(points, points)[:, None] + self.floor))

    def energy_bounds(self, energies: Tensor, offsets: Tensor, ball: Ball) -> tuple[Tensor, Tensor]:
        sines, scale = ball.radii / (ball.lengths.square() + self.floor).sqrt(), self.gain.length
        chords = (2 * (sines.clamp(max=1).asin() / 2).sin()).where(sines < 1, 2)
        doubts = 2 * scale**2 * ball.doubts / (ball.shortest.square() + self.floor)
        low, high = _energy_range(energies, offsets, scale * chords)
        return low - doubts, high.clamp(max=scale**2) + doubts

    def subspace(self, sample: Tensor, principal_axes: Axes) -> tuple[Tensor, Tensor]:
        """Targets only *choose* the axes, which are then blind to all that is free."""
        axes = principal_axes(self.gain.targets(sample)).T
        (filters,) = torch.func.vjp(self.gain.detail, axes)[1](axes)
        return torch.full_like(sample[0], 0.5), torch.linalg.qr(filters.T).Q

    def class_distance(self, points: Tensor, in_pixels: Callable[[], float]) -> float:
        return self.CONTRAST_SHARE * float(points.norm(dim=1).median())

    def squared_unit(self, points: Tensor, distance: float) -> Tensor | float:
        # The second term keeps a blank image from weighing infinitely much.
        return self.CONTRAST_SHARE**2 * dot(points, points) + 1e-3 * distance**2

    def background(self, images: Tensor, lens: Subspace) -> Tensor:
        return self.gain.background(images)

    def samples(self, centres: Tensor, tangents: Tensor, lens: Subspace) -> Tensor:
        longest = torch.linalg.svd(tangents, full_matrices=False).Vh[:, 0] @ lens.axes.T
        return 0.5 + F.normalize(longest, p=torch.inf) / 2


def _energy_range(energies: Tensor, offsets: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """If the root of each, less its chart's offset, moves by at most `moves`."""
    roots = (energies - offsets).clamp(min=0).sqrt()
    return (roots - moves).clamp(min=0).square() + offsets, (roots + moves).square() + offsets


def make_chart_likelihood(spec: ChartsSpec, shape: Shape) -> ChartLikelihood:
    if spec.likelihood == "pixels":
        return ChartLikelihood()
    gain = {"gain": FreeGain, "photo": Photo}[spec.likelihood](spec, shape)
    return RelativeChartLikelihood(gain, spec.dimensions)
