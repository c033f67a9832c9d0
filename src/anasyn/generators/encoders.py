"""Encoders: from an image to a Gaussian over each group's latents."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.decoders import patch_size
from anasyn.generators.layers import StackedConvolution, StackedLinear

LOG_DEVIATIONS = (-3.0, 0.5)
"""The range of a posterior's log standard deviation. Without a KL term it would fall for ever."""


class Encoders(nn.Module):
    """A convolutional body, shared or one per group, under a linear head per group.

    If `signless`, an image and its negative look almost alike to it. With `one_head`, the heads
    differ only in their biases.
    """

    CHANNELS = 32
    DENSE_WEIGHTS = 4_000_000
    """The budget for the bodies' dense layers: many separate encoders each get a narrow one."""

    def __init__(
        self,
        groups: int,
        latent_size: int,
        shape: Shape,
        rng: torch.Generator,
        *,
        shared: bool,
        signless: bool,
        one_head: bool,
    ) -> None:
        super().__init__()
        self.shape, self.shared = shape, shared
        self.first_activation = torch.abs if signless else F.silu
        bodies = 1 if shared else groups
        stride = patch_size(shape)
        cells = math.ceil(shape.height / stride / 2) * math.ceil(shape.width / stride / 2)
        features = cells * self.CHANNELS
        width = max(
            latent_size, min(256 if shared else 128, self.DENSE_WEIGHTS // (bodies * features))
        )
        self.fine = StackedConvolution(
            bodies, shape.channels, self.CHANNELS, 2 * stride - 1, stride, rng
        )
        self.coarse = StackedConvolution(bodies, self.CHANNELS, self.CHANNELS, 3, 2, rng)
        self.dense = StackedLinear(bodies, features, width, rng)
        self.head = StackedLinear(groups, width, 2 * latent_size, rng, shared=one_head)

    def forward(self, images: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log standard deviations for flat images (tiles, rows, pixels)."""
        return self.posterior(self.features(images, groups), groups)

    def features(self, images: Tensor, groups: Tensor) -> Tensor:
        """The body's output. A shared body ignores `groups`."""
        tiles, rows, _ = images.shape
        if self.shared:
            images, groups = images.flatten(0, 1)[None], groups.new_zeros(1)
        maps = images.transpose(0, 1).reshape(images.shape[1], -1, *self.shape[1:])
        maps = self.first_activation(self.fine(maps.to(memory_format=torch.channels_last), groups))
        maps = F.silu(self.coarse(maps, groups))
        maps = maps.reshape(len(maps), len(groups), -1).transpose(0, 1)
        return F.silu(self.dense.select(groups)(maps)).view(tiles, rows, -1)

    def posterior(self, features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        means, spreads = self.head.select(groups)(features).chunk(2, dim=-1)
        low, high = LOG_DEVIATIONS
        return means, low + (high - low) * spreads.sigmoid()
