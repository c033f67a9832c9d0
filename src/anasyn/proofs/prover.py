"""An atlas's radii in three norms, and the rounding that they must allow for."""

import functools
import math

import torch
from torch import Tensor

from anasyn.generators.charts import Solved
from anasyn.lenses.subspace import Subspace
from anasyn.proofs import bounds

NORMS = ("l1", "l2", "linf")
ROUNDOFF = 2.0**-24
"""Of float32."""
TIGHTENED_RIVALS = 3
"""The fourth nearest chart's plain bound is seldom below the nearest one's tight bound."""
MAX_SUMMED_PIXELS = 1024
"""Summing a chart's |U'U| for Linf takes time quadratic in the pixels. Larger images skip it."""


class Prover:
    """Proves radii for a lens and charts, both in float64."""

    def __init__(self, lens: Subspace, charts: Solved) -> None:
        self.lens, self.charts = lens, charts
        self.farthest_centre = float(charts.centres.norm(dim=1).max())
        self.largest_offset = float(charts.offsets.abs().max())
        self.mean = lens.mean.float()
        farthest_image = lens.mean.abs().maximum((1 - lens.mean).abs()).norm()
        self.slack = float(8 * ROUNDOFF * self._scale(farthest_image))
        """The margin that rounding the logits to float32 could close."""

    def radii(self, images: Tensor, norm: str) -> Tensor:
        """(images,), for flat images."""
        parts = images.double().split(self.charts.points_at_once // 2)
        return torch.cat([self._radii(part, norm).amin(dim=1) for part in parts])

    def float32_error(self, images: Tensor) -> Tensor:
        """A worst-case bound on the error of a float32 energy, for sums taken in any order."""
        _, rank, dimensions = self.charts.frames.shape
        growth = 1.01 * ROUNDOFF * (images.shape[1] + dimensions + rank + 8)
        terms = 2 * (math.sqrt(dimensions) + math.sqrt(rank) + 2)
        return growth * terms * self._scale((images - self.mean).norm(dim=1))

    def _scale(self, distances: Tensor) -> Tensor:
        """Bounds every term of an energy, for images at these distances from the mean."""
        return (distances + self.farthest_centre).square() + self.largest_offset

    def _radii(self, images: Tensor, norm: str) -> Tensor:
        """(images, charts): the best bound that we have against each rival chart."""
        points = self.lens(images)
        margins = bounds.margins_of(self.charts, points)
        margins = margins._replace(values=margins.values - self.slack)
        radii = self._l2_radii(images, points, margins)
        if norm == "l2":
            return radii
        dual = math.inf if norm == "l1" else 1
        curvatures = self._l1_curvatures if norm == "l1" else self._linf_curvatures
        own, slopes = self.charts.residuals(margins.own, points), []
        for centre, frame in zip(self.charts.centres, self.charts.frames, strict=True):
            gaps = points - centre
            halves = gaps - gaps @ frame.T @ frame - own  # of the margin's gradient
            slopes.append((halves @ self.lens.axes.T).norm(dual, dim=1))
        direct = bounds.dual_radii(margins.values, torch.stack(slopes, dim=1), curvatures)
        # An L2 ball holds the L1 ball of the same radius, and a smaller Linf ball.
        return direct.maximum(radii / images.shape[1] ** (0.5 / dual))

    def _l2_radii(self, images: Tensor, points: Tensor, margins: bounds.Margins) -> Tensor:
        """The plain bound for every rival, and the tight one for the nearest."""
        radii, t = bounds.plain_radii(margins)
        count = min(TIGHTENED_RIVALS, radii.shape[1] - self.charts.each)
        plain, rivals = radii.topk(count, largest=False)
        # Any point gives a sound bound, so float32 is enough to look for a good one.
        quick, exact = (
            bounds.TightBound(charts, axes, images, points, margins.own, rivals)
            for charts, axes in (self._in_float32, (self.charts, self.lens.axes))
        )
        tight = exact.radii(*quick.approach(t.gather(1, rivals)), self.slack)
        return radii.scatter(1, rivals, plain.fmax(tight))

    @functools.cached_property
    def _in_float32(self) -> tuple[Solved, Tensor]:
        return self.charts.to(torch.float32), self.lens.axes.float()

    @functools.cached_property
    def _l1_curvatures(self) -> Tensor:
        """For each chart, a k with |U e|^2 <= k |e|_1^2."""
        rows = (frame @ self.lens.axes.T for frame in self.charts.frames)
        return torch.stack([some.square().sum(0).max() for some in rows])

    @functools.cached_property
    def _linf_curvatures(self) -> Tensor:
        """For each chart, a k with |U e|^2 <= k |e|_inf^2."""
        pixels = len(self.lens.axes)
        rows = (frame @ self.lens.axes.T for frame in self.charts.frames)
        if pixels <= MAX_SUMMED_PIXELS:
            return torch.stack([(some.T @ some).abs().sum() for some in rows]).clamp(max=pixels)
        return torch.stack([some.abs().sum(1).square().sum() for some in rows]).clamp(max=pixels)
