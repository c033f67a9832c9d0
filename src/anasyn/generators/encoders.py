"""Encoders: from an image to a Gaussian over each group's latents."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.layers import StackedConvolution, StackedLinear, initial
from anasyn.specs import NetworkSpec


class Encoders(nn.Module):
    """A convolutional body, shared or one per group, under a linear head per group.

    With many classes, one more head gives a *selector*, whose products with the classes' keys are
    logits. They never decide an answer, and only say where a search may start.
    """

    def __init__(
        self, spec: NetworkSpec, groups: int, latent_size: int, shape: Shape, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.spec, self.shape, self.shared = spec, shape, spec.shared_encoder
        # Where a gain may be negative, an image and its negative should look almost alike.
        self.first_activation = F.silu if spec.likelihood == "pixels" else torch.abs
        bodies, channels, stride = 1 if self.shared else groups, spec.encoder_channels, spec.patch
        self.fine = StackedConvolution(
            bodies, shape.channels, channels, 2 * stride - 1, stride, rng
        )
        self.coarse = StackedConvolution(bodies, channels, channels, 3, 2, rng)
        features = encoder_cells(shape, stride) * channels
        self.dense = StackedLinear(bodies, features, spec.encoder_width, rng)
        self.head = StackedLinear(
            groups, spec.encoder_width, 2 * latent_size, rng, shared=spec.shared_head
        )
        self.fine_blocks, self.coarse_blocks = (
            nn.ModuleList(
                StackedConvolution(bodies, channels, channels, 3, 1, rng)
                for _ in range(spec.encoder_blocks)
            )
            for _ in range(2)
        )
        if spec.selector_size:
            width = spec.encoder_width
            self.selector = initial(width, spec.selector_size, fan_in=width, rng=rng)

    def features(self, images: Tensor, groups: Tensor) -> Tensor:
        """The body's output for (tiles, rows, pixels). A shared body ignores `groups`."""
        tiles, rows, _ = images.shape
        if self.shared:
            images, groups = images.flatten(0, 1)[None], groups.new_zeros(1)
        maps = images.transpose(0, 1).reshape(images.shape[1], -1, *self.shape[1:])
        maps = self.first_activation(self.fine(maps.to(memory_format=torch.channels_last), groups))
        for block in self.fine_blocks:
            maps = maps + F.silu(block(maps, groups))
        maps = F.silu(self.coarse(maps, groups))
        for block in self.coarse_blocks:
            maps = maps + F.silu(block(maps, groups))
        maps = maps.reshape(len(maps), len(groups), -1).transpose(0, 1)
        return F.silu(self.dense.select(groups)(maps)).view(tiles, rows, -1)

    def posterior(self, features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log standard deviations."""
        means, spreads = self.head.select(groups)(features).chunk(2, dim=-1)
        low, high = self.spec.min_log_deviation, self.spec.max_log_deviation
        return means, low + (high - low) * spreads.sigmoid()


def encoder_cells(shape: Shape, patch: int) -> int:
    """In the last map of an encoder's body."""
    return math.ceil(shape.height / patch / 2) * math.ceil(shape.width / patch / 2)
