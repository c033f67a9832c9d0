"""Linear charts: generators whose best latent has a closed form.

A chart has a centre m, tangent rows J and an offset b. With d = x - m,

    E(x) = min_u |d - J'u|^2 + |u|^2 + b = |d|^2 - |U d|^2 + b,    U = inv(L) J,  L L' = J J' + I.

U has spectral norm below 1. All charts lie in one subspace through the data's mean, so an image is
projected once, and what lies outside the subspace adds the same to every energy.
"""

from typing import NamedTuple

import torch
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
    framed_centres: Tensor
    """U m, (charts, rank)."""

    def contracted(self) -> "Solved":
        """With |U| <= 1 as it is stored, whatever rounding did. Every proof rests on that."""
        norms = torch.linalg.matrix_norm(self.frames, ord=2).clamp(min=1)[:, None]
        frames, framed_centres = self.frames / norms[..., None], self.framed_centres / norms
        return self._replace(frames=frames, framed_centres=framed_centres)

    def along(self, points: Tensor) -> Tensor:
        """U d for every chart and point, (charts, rank, points), by one matrix product."""
        flat = torch.addmm(
            self.framed_centres.view(-1, 1), self.frames.flatten(0, 1), points.T, beta=-1
        )
        return flat.view(*self.framed_centres.shape, len(points))

    def energies(self, points: Tensor, along: Tensor) -> Tensor:
        """(charts, points), less the |point|^2 that all charts share."""
        constant = dot(self.centres, self.centres) + self.offsets
        return torch.addmm(
            constant[:, None], self.centres, points.T, alpha=-2
        ) - along.square().sum(1)

    def energies_of(self, charts: Tensor, points: Tensor) -> Tensor:
        """The full energy of each point (..., dimensions) in its own one of `charts` (...)."""
        gaps = points - self.centres[charts]
        along = (select(self.frames, charts) @ gaps[..., None])[..., 0]
        return dot(gaps, gaps) - dot(along, along) + self.offsets[charts]


def select(frames: Tensor, charts: Tensor) -> Tensor:
    """`frames[charts]`, with a backward pass that is several times faster, and deterministic."""
    return frames.index_select(0, charts.flatten()).view(*charts.shape, *frames.shape[1:])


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
        lower = torch.linalg.cholesky(tangents.double() @ tangents.double().mT + identity)
        frames = torch.linalg.solve_triangular(lower, identity, upper=False).to(dtype) @ tangents
        return Solved(
            centres, frames, self.offsets.to(dtype), (frames @ centres[..., None])[..., 0]
        )
