"""The linear lens: orthonormal axes through a point."""

import copy
from typing import Self

import torch
from torch import Tensor, nn


class Subspace(nn.Module):
    """Projects flat images (..., pixels) to points (..., dimensions). It stretches no distance."""

    lipschitz = 1.0

    mean: Tensor
    axes: Tensor

    def __init__(self, pixels: int, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(pixels))
        self.register_buffer("axes", torch.zeros(pixels, dimensions))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) @ self.axes

    def exact(self) -> Self:
        """A float64 copy, orthonormal again after rounding: each axis moves as little as it can."""
        lens = copy.deepcopy(self).double()
        axes, triangle = torch.linalg.qr(lens.axes)
        lens.axes = torch.where(triangle.diagonal() < 0, -axes, axes)
        return lens
