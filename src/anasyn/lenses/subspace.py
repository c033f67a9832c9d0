"""The fixed lens: the data's principal axes, through a point."""

import copy
import math
from typing import Self

import torch
from torch import Tensor

from anasyn.lenses.base import Lens, sum_error
from anasyn.tensors import all_dots, dot


class Subspace(Lens):
    mean: Tensor
    axes: Tensor
    """(pixels, dimensions), orthonormal."""

    def __init__(self, pixels: int, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(pixels))
        self.register_buffer("axes", torch.zeros(pixels, dimensions))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) @ self.axes

    def exact(self) -> Self:
        """Orthonormal again after rounding: each axis moves as little as it can."""
        lens = copy.deepcopy(self).double()
        axes, triangle = torch.linalg.qr(lens.axes)
        lens.axes = torch.where(triangle.diagonal() < 0, -axes, axes)
        return lens

    def with_errors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        centred = images - self.mean
        return all_dots(centred, self.axes.T), self.error_growth * centred.detach().norm(dim=1)

    @property
    def error_growth(self) -> float:
        pixels, dimensions = self.axes.shape
        return sum_error(pixels) * math.sqrt(dimensions)

    @property
    def matrix(self) -> Tensor:
        return self.axes

    def longest_point(self) -> float:
        return float(self.mean.abs().maximum((1 - self.mean).abs()).norm())

    def squared_lengths(self, images: Tensor, points: Tensor) -> Tensor:
        centred = images - self.mean
        return dot(centred, centred)
