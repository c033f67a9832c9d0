"""Linear charts: generators whose best latent has a closed form.

A chart has a centre m, tangent rows J and an offset b. With d = x - m,

    E(x) = min_u |d - J'u|^2 + |u|^2 + b = |d|^2 - |U d|^2 + b,    U = inv(L) J,  L L' = J J' + I.

U has spectral norm below 1. Here x is a *point*: an image behind the lens. A chart's *score* is its
energy less the |x|^2 that all charts share.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.tensors import all_dots, dot

VALUES_IN_CACHE = 1_000_000


class Solved(NamedTuple):
    """Charts with the search solved, in class order."""

    centres: Tensor
    """(charts, dimensions)."""
    frames: Tensor
    """U, (charts, rank, dimensions)."""
    offsets: Tensor
    """b, (charts,)."""
    affine: Tensor
    """Rows (U, -U m), stacked: times (x, 1) they give every U d."""
    columns: Tensor
    """U', (charts, dimensions, rank)."""
    gram: Tensor
    """U U', (charts, rank, rank)."""
    constants: Tensor
    """|m|^2 + b, (charts, 1)."""
    each: int
    """Charts per class."""

    @classmethod
    def of(cls, centres: Tensor, frames: Tensor, offsets: Tensor, each: int) -> Self:
        fixed = frames.detach()  # training differentiates only `energies_of`
        affine = torch.cat([fixed, -fixed @ centres.detach()[..., None]], dim=2).flatten(0, 1)
        constants = (dot(centres, centres) + offsets).detach()[:, None]
        columns = fixed.mT.contiguous()
        return cls(centres, frames, offsets, affine, columns, fixed @ columns, constants, each)

    def contracted(self) -> Self:
        """With |U| <= 1 as it is stored, whatever rounding did. Every proof rests on that."""
        norms = torch.linalg.matrix_norm(self.frames, ord=2, keepdim=True).clamp(min=1)
        return self.of(self.centres, self.frames / norms, self.offsets, self.each)

    def to(self, dtype: torch.dtype) -> Self:
        return self._mapped(lambda part: part.to(dtype))

    def by_class(self) -> list[Self]:
        """Views, each of one class's charts."""
        classes = len(self.centres) // self.each
        return [
            self._mapped(lambda part, own=own: part.chunk(classes)[own]) for own in range(classes)
        ]

    def _mapped(self, function: Callable[..., Tensor]) -> Self:
        centres, frames, offsets, affine, columns, gram, constants = map(function, self[:-1])
        return type(self)(centres, frames, offsets, affine, columns, gram, constants, self.each)

    @property
    def points_at_once(self) -> int:
        budget = VALUES_IN_CACHE * (1 if self.centres.device.type == "cpu" else 100)
        return 32 * max(1, budget // (32 * len(self.affine)))

    def belong_to(self, class_ids: Tensor) -> Tensor:
        """(charts, len(class_ids)), bool: which charts are each class's own."""
        charts = torch.arange(len(self.centres), dtype=torch.int64, device=class_ids.device)
        return charts[:, None] // self.each == class_ids

    def along(self, points: Tensor) -> Tensor:
        """U d for every chart and point, (charts, rank, points), by one matrix product."""
        return all_dots(self.affine, F.pad(points, (0, 1), value=1)).view(*self.gram.shape[:2], -1)

    def scores(self, points: Tensor, along: Tensor) -> Tensor:
        """(charts, points)."""
        return (self.constants - along.square().sum(1)).addmm(self.centres, points.T, alpha=-2)

    def class_scores(self, points: Tensor) -> Tensor:
        """(points, classes): the score of each class's best chart."""
        if not torch.compiler.is_exporting() and len(points) > self.points_at_once:
            return torch.cat(list(map(self.class_scores, points.split(self.points_at_once))))
        scores = self.scores(points, self.along(points))
        return torch.unflatten(scores, 0, (-1, self.each)).amin(1).T

    def residuals(self, charts: Tensor, points: Tensor) -> Tensor:
        """Each point less its best drawing by its one of `charts`: half its energy's gradient."""
        gaps, frames = (points - self.centres[charts])[..., None, :], select(self.frames, charts)
        return (gaps - gaps @ frames.mT @ frames)[..., 0, :]

    def projected(self, charts: Tensor, gaps: Tensor) -> Tensor:
        """U'U d, for each d (..., dimensions) in its own one of `charts` (...).

        For several charts a point. `residuals` has plain products, which ONNX can hold.
        """
        return _each_times(_each_times(gaps, self.columns, charts), self.frames, charts)

    def energies_of(self, charts: Tensor, points: Tensor) -> Tensor:
        """The full energy of each point (..., dimensions) in its own one of `charts` (...)."""
        gaps = points - select(self.centres, charts)
        along = (select(self.frames, charts) @ gaps[..., None])[..., 0]
        return dot(gaps, gaps) - dot(along, along) + select(self.offsets, charts)


def select(table: Tensor, charts: Tensor) -> Tensor:
    """`table[charts]`, with a backward pass that is several times faster, and deterministic."""
    return table.index_select(0, charts.flatten()).view(*charts.shape, *table.shape[1:])


def _each_times(vectors: Tensor, matrices: Tensor, which: Tensor) -> Tensor:
    """`vector @ matrices[which]`, as a weighted sum of rows: copying the matrices costs more."""
    height = matrices.shape[1]
    rows = height * which.reshape(-1, 1) + torch.arange(height, device=which.device)
    weights = vectors.reshape(rows.shape)
    sums = F.embedding_bag(rows, matrices.flatten(0, 1), mode="sum", per_sample_weights=weights)
    return sums.view(*which.shape, matrices.shape[2])


class Charts(nn.Module):
    """The weights of an atlas: equally many charts for each class."""

    def __init__(self, classes: int, each: int, rank: int, dimensions: int) -> None:
        super().__init__()
        self.each = each
        self.centres = nn.Parameter(torch.zeros(classes * each, dimensions))
        self.tangents = nn.Parameter(torch.zeros(classes * each, rank, dimensions))
        self.offsets = nn.Parameter(torch.zeros(classes * each))

    def solve(self, dtype: torch.dtype) -> Solved:
        """Long, nearly parallel tangents break a float32 Cholesky, so that step is float64."""
        tangents, centres = self.tangents.to(dtype), self.centres.to(dtype)
        identity = torch.eye(tangents.shape[1], dtype=torch.float64, device=tangents.device)
        # Only NaN can make it fail, and training reports that as divergence.
        lower = torch.linalg.cholesky_ex(tangents.double() @ tangents.double().mT + identity).L
        frames = torch.linalg.solve_triangular(lower, identity, upper=False).to(dtype) @ tangents
        return Solved.of(centres, frames, self.offsets.to(dtype), self.each)
