"""An atlas's radii in three norms, and the rounding that they must allow for."""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.generators.charts import Solved
from anasyn.lenses.base import ROUNDOFF, Lens, sum_error
from anasyn.proofs import bounds

NORMS = ("l1", "l2", "linf")
TIGHTENED_RIVALS = 3
"""The next rival's plain bound then comes close to their tight ones, and each costs as much."""
MAX_SUMMED_PIXELS = 1024
"""Summing a chart's |U'U| for Linf takes time quadratic in the pixels. Larger images skip it."""

Values = TypeVar("Values", Tensor, NDArray[Any])


class Prover:
    """Proves radii for a lens that stretches no distance, and charts behind it, both in float64.

    `floor` is the least length, squared, by which the likelihood divides a score.
    """

    def __init__(self, lens: Lens, charts: Solved, pixels: int, floor: float) -> None:
        self.lens, self.charts, self.pixels, self.floor = lens, charts, pixels, floor
        self.farthest_centre = float(charts.centres.norm(dim=1).max())
        self.largest_offset = float(charts.offsets.abs().max())
        self.matrix, self.longest_point = lens.matrix, lens.longest_point()

    def radii(self, images: Tensor, norm: str) -> Tensor:
        """(images,), for flat images."""
        at_once = min(self.charts.points_at_once // 2, max(16, 200_000 // self.pixels))
        return torch.cat([self._radii(part, norm) for part in images.double().split(at_once)])

    def point_radii(self, charts: Solved, points: Tensor) -> Tensor:
        """How far each point can move behind the lens, by the plain bound alone."""
        radii = bounds.plain_radii(self._margins(charts, points)[0])[0].amin(dim=1)
        # Behind a convolution, the slack holds only so far.
        return radii.minimum(points.norm(dim=1)) if self.matrix is None else radii

    def float32_doubt(self, lengths: Values, errors: Values) -> Values:
        """The margin that float32 could get wrong, for points so long and at most so far off."""
        _, rank, dimensions = self.charts.frames.shape
        lengths = lengths + errors
        moved = 2 * (lengths + self.farthest_centre) * errors
        summed = sum_error(dimensions + rank) * 2 * (math.sqrt(rank) + 2) * self._scale(lengths)
        doubt: Values = 2.1 * (moved + summed) + self._slack(lengths)
        return doubt

    def _scale(self, lengths: Values) -> Values:
        """Bounds every term of an energy, for points of these lengths."""
        scale: Values = (lengths + self.farthest_centre) ** 2 + self.largest_offset
        return scale

    def _slack(self, lengths: Values) -> Values:
        """The margin that rounding logits to float32 could close, up to twice these lengths."""
        longest = 2 * lengths if self.matrix is None else 0 * lengths + self.longest_point
        slack: Values = 8 * ROUNDOFF * (self._scale(longest) + self.floor)
        return slack

    def _margins(self, charts: Solved, points: Tensor) -> tuple[bounds.Margins, Tensor]:
        """Less the slack (images, 1), which is returned too."""
        margins, slack = bounds.margins_of(charts, points), self._slack(points.norm(dim=1))[:, None]
        return margins._replace(values=margins.values - slack), slack

    def _radii(self, images: Tensor, norm: str) -> Tensor:
        points = self.lens(images)
        # An L2 ball holds the L1 ball of the same radius, and a smaller Linf ball.
        inscribed = 1 / math.sqrt(self.pixels) if norm == "linf" else 1
        if self.matrix is None:
            return inscribed * self.point_radii(self.charts, points)
        margins, slack = self._margins(self.charts, points)
        radii, t = bounds.plain_radii(margins)  # (images, charts)
        plain, rivals = radii.topk(self._tightened_rivals, largest=False)
        # Any point gives a sound bound, so float32 is enough to look for a good one.
        quick, exact = (
            bounds.TightBound(charts, matrix, images, points, margins.own, rivals)
            for charts, matrix in (self._in_float32, (self.charts, self.matrix))
        )
        tight = exact.radii(*quick.approach(t.gather(1, rivals)), slack)
        radii = inscribed * radii.scatter(1, rivals, plain.fmax(tight))
        if norm != "l2":
            radii = radii.maximum(self._dual_radii(points, margins, norm))
        return radii.amin(dim=1)

    def _dual_radii(self, points: Tensor, margins: bounds.Margins, norm: str) -> Tensor:
        assert self.matrix is not None
        own, slopes = self.charts.residuals(margins.own, points), []
        for centre, frame in zip(self.charts.centres, self.charts.frames, strict=True):
            gaps = points - centre
            halves = (gaps - gaps @ frame.T @ frame - own) @ self.matrix.T  # of the gradient
            slopes.append(halves.norm(math.inf if norm == "l1" else 1, dim=1))
        curvatures = self._l1_curvatures if norm == "l1" else self._linf_curvatures
        return bounds.dual_radii(margins.values, torch.stack(slopes, dim=1), curvatures)

    @property
    def _tightened_rivals(self) -> int:
        return min(TIGHTENED_RIVALS, len(self.charts.frames) - self.charts.each)

    @functools.cached_property
    def _in_float32(self) -> tuple[Solved, Tensor]:
        assert self.matrix is not None
        return self.charts.to(torch.float32), self.matrix.float()

    @functools.cached_property
    def _l1_curvatures(self) -> Tensor:
        """For each chart, a k with |U e|^2 <= k |e|_1^2."""
        return torch.stack([rows.square().sum(0).max() for rows in self._frames_in_pixels()])

    @functools.cached_property
    def _linf_curvatures(self) -> Tensor:
        """For each chart, a k with |U e|^2 <= k |e|_inf^2."""
        small = self.pixels <= MAX_SUMMED_PIXELS
        sums = [
            (rows.T @ rows).abs().sum() if small else rows.abs().sum(1).square().sum()
            for rows in self._frames_in_pixels()
        ]
        return torch.stack(sums).clamp(max=self.pixels)

    def _frames_in_pixels(self) -> Iterator[Tensor]:
        assert self.matrix is not None
        return (frame @ self.matrix.T for frame in self.charts.frames)
