"""Linear charts: generators whose best latent has a closed form.

A chart has a centre m, tangent rows J and an offset b. With d = x - m,

    E(x) = min_u |d - J'u|^2 + |u|^2 + b = |d|^2 - |U d|^2 + b,    U = inv(L) J,  L L' = J J' + I.

U has spectral norm below 1. All charts lie in one subspace through the data's mean, so an image is
projected once, and what lies outside the subspace adds the same to every energy.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.tensors import dot


class Solved(NamedTuple):
    """Charts with the search solved, in the subspace's coordinates. Charts are in class order."""

    centres: Tensor
    """(charts, dimensions)."""
    frames: Tensor
    """U, (charts, rank, dimensions)."""
    offsets: Tensor
    """b, (charts,)."""
    affine: Tensor
    """Rows (U, -U m), stacked: times (x, 1) they give every U d."""
    gram: Tensor
    """U U', (charts, rank, rank)."""

    @classmethod
    def of(cls, centres: Tensor, frames: Tensor, offsets: Tensor) -> Self:
        fixed = frames.detach()  # training differentiates only `energies_of`
        affine = torch.cat([fixed, -fixed @ centres.detach()[..., None]], dim=2).flatten(0, 1)
        return cls(centres, frames, offsets, affine, fixed @ fixed.mT)

    def contracted(self) -> Self:
        """With |U| <= 1 as it is stored, whatever rounding did. Every proof rests on that."""
        norms = torch.linalg.matrix_norm(self.frames, ord=2, keepdim=True).clamp(min=1)
        return self.of(self.centres, self.frames / norms, self.offsets)

    def along(self, points: Tensor) -> Tensor:
        """U d for every chart and point, (charts, rank, points), by one matrix product."""
        return (self.affine @ F.pad(points, (0, 1), value=1).T).view(*self.gram.shape[:2], -1)

    def energies(self, points: Tensor, along: Tensor) -> Tensor:
        """(charts, points), less the |point|^2 that all charts share."""
        constant = (dot(self.centres, self.centres) + self.offsets)[:, None] - along.square().sum(1)
        return constant.addmm(self.centres, points.T, alpha=-2)

    def energies_of(self, charts: Tensor, points: Tensor) -> Tensor:
        """The full energy of each point (..., dimensions) in its own one of `charts` (...)."""
        gaps = points - select(self.centres, charts)
        along = (select(self.frames, charts) @ gaps[..., None])[..., 0]
        return dot(gaps, gaps) - dot(along, along) + select(self.offsets, charts)


def select(table: Tensor, charts: Tensor) -> Tensor:
    """`table[charts]`, with a backward pass that is several times faster, and deterministic."""
    return table.index_select(0, charts.flatten()).view(*charts.shape, *table.shape[1:])


class Charts(nn.Module):
    """The weights of an atlas: equally many charts for each class."""

    mean: Tensor
    axes: Tensor

    def __init__(self, classes: int, each: int, rank: int, dimensions: int, pixels: int) -> None:
        super().__init__()
        self.each = each
        self.register_buffer("mean", torch.zeros(pixels))
        self.register_buffer("axes", torch.zeros(pixels, dimensions))
        self.centres = nn.Parameter(torch.zeros(classes * each, dimensions))
        self.tangents = nn.Parameter(torch.zeros(classes * each, rank, dimensions))
        self.offsets = nn.Parameter(torch.zeros(classes * each))

    def basis(self) -> Tensor:
        """The axes in float64, orthonormal again after rounding: each moves as little as it can."""
        basis, triangle = torch.linalg.qr(self.axes.double())
        return torch.where(triangle.diagonal() < 0, -basis, basis)

    def solve(self, dtype: torch.dtype) -> Solved:
        """Long, nearly parallel tangents break a float32 Cholesky, so that step is float64."""
        tangents, centres = self.tangents.to(dtype), self.centres.to(dtype)
        identity = torch.eye(tangents.shape[1], dtype=torch.float64, device=tangents.device)
        # Only NaN can make it fail, and training reports that as divergence.
        lower = torch.linalg.cholesky_ex(tangents.double() @ tangents.double().mT + identity).L
        frames = torch.linalg.solve_triangular(lower, identity, upper=False).to(dtype) @ tangents
        return Solved.of(centres, frames, self.offsets.to(dtype))
