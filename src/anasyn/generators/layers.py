"""Layers that hold every group's weights in one tensor.

Activations are *tiles* of shape (tiles, rows, ...). All rows of a tile belong to one group, and a
vector `groups` of shape (tiles,) says which, so any mix of groups costs one batched product.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def initial(*shape: int, fan_in: int, rng: torch.Generator) -> nn.Parameter:
    """Normal weights that keep the variance of their input."""
    weights = torch.empty(shape)
    if not weights.is_meta:
        weights.normal_(generator=rng).div_(math.sqrt(fan_in))
    return nn.Parameter(weights)


def silu_backward(gradient: Tensor, inputs: Tensor) -> Tensor:
    """`gradient * silu'(inputs)`: in one pass over memory, unless it must be differentiable."""
    if torch.is_grad_enabled():
        gate = inputs.sigmoid()
        return gradient * gate * (1 + inputs * (1 - gate))
    result: Tensor = torch.ops.aten.silu_backward(gradient, inputs)
    return result


class Affine(NamedTuple):
    """A dense layer's weights, gathered for some tiles."""

    weight: Tensor
    """(tiles, inputs, outputs), or (inputs, outputs) if shared."""
    bias: Tensor
    """(tiles, 1, outputs)."""

    def __call__(self, inputs: Tensor) -> Tensor:
        return (inputs @ self.weight).add_(self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        """The gradient at the inputs."""
        return gradient @ self.weight.mT

    def detach(self) -> "Affine":
        return Affine(self.weight.detach(), self.bias.detach())


class StackedLinear(nn.Module):
    """A dense layer per group. If `shared`, the groups differ only in their biases."""

    def __init__(
        self,
        groups: int,
        inputs: int,
        outputs: int,
        rng: torch.Generator,
        *,
        shared: bool = False,
        bias_rate: float = 1.0,
    ) -> None:
        super().__init__()
        self.bias_rate = bias_rate
        copies = () if shared else (groups,)
        self.weight = initial(*copies, inputs, outputs, fan_in=inputs, rng=rng)
        self.bias = nn.Parameter(torch.zeros(groups, 1, outputs))

    def select(self, groups: Tensor) -> Affine:
        weight = self.weight if self.weight.ndim == 2 else self.weight.index_select(0, groups)
        return Affine(weight, self.bias_rate * self.bias.index_select(0, groups))


class StackedConvolution(nn.Module):
    """A convolution per group. Activations are (rows, tiles * channels, height, width)."""

    def __init__(
        self, groups: int, inputs: int, outputs: int, kernel: int, stride: int, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.stride = stride
        self.weight = initial(
            groups, outputs, inputs, kernel, kernel, fan_in=inputs * kernel**2, rng=rng
        )
        self.bias = nn.Parameter(torch.zeros(groups, outputs))

    def forward(self, inputs: Tensor, groups: Tensor) -> Tensor:
        weight = self.weight.index_select(0, groups).flatten(0, 1)
        bias = self.bias.index_select(0, groups).flatten()
        padding = weight.shape[-1] // 2
        return F.conv2d(inputs, weight, bias, self.stride, padding, groups=len(groups))
