"""Stacks of decoders: latents (tiles, rows, latent) to flat drawings (tiles, rows, pixels)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.layers import StackedLinear, initial, silu_backward
from anasyn.generators.members import Members
from anasyn.specs import NetworkSpec

Backward = Callable[[Tensor], Tensor]
"""From a gradient at the drawings to the gradient at the latents. Weights get none."""

Drawn = tuple[Tensor, Backward]
Decode = Callable[[Tensor], Drawn]


class Decoders(nn.Module):
    """One decoder per group."""

    relative_cost = 1
    """Of a drawn pixel, against the trunk decoder's."""

    def select(self, groups: Tensor) -> Decode:
        """The decoders of these tiles. Their weights are gathered once, for a whole descent."""
        raise NotImplementedError

    def start_at(self, brightness: float) -> None:
        """Begin near this mean pixel. Rushing down to it from grey can saturate the sigmoid."""


class TrunkDecoders(Decoders):
    """Per group, two dense layers draw a coarse feature map. Two shared convolutions finish it.

    All the work is on the coarse grid, each cell of which becomes one patch of pixels.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        groups: int,
        latent_size: int,
        shape: Shape,
        rng: torch.Generator,
        members: Members | None = None,
    ) -> None:
        """With `members`, a selector follows the `latent_size` dimensions of a latent."""
        super().__init__()
        self.latent_size, self.shape, self.patch = latent_size, shape, spec.patch
        self.grid = trunk_grid(shape, spec.patch)
        features, outputs = math.prod(self.grid) * spec.features, shape.channels * self.patch**2
        shared, rate = spec.shared_features, spec.feature_bias_rate
        self.first = StackedLinear(groups, latent_size, spec.width, rng)
        # Templates take the place of a shared layer's biases.
        self.has_one_bias = shared and members is not None
        biases = 1 if self.has_one_bias else groups
        self.second = StackedLinear(
            biases, spec.width, features, rng, shared=shared, bias_rate=rate
        )
        self.mix = initial(spec.hidden, spec.features, 3, 3, fan_in=9 * spec.features, rng=rng)
        self.mix_bias = nn.Parameter(torch.zeros(spec.hidden))
        self.paint = initial(outputs, spec.hidden, 3, 3, fan_in=9 * spec.hidden, rng=rng)
        self.paint_bias = nn.Parameter(torch.zeros(outputs))
        self.members = members

    def select(self, groups: Tensor) -> Decode:
        first = self.first.select(groups)
        second = self.second.select(groups.new_zeros(1) if self.has_one_bias else groups)
        blend = self.members.select(groups) if self.members else None
        mix, paint = _channels_last(self.mix), _channels_last(self.paint)
        # The backward pass of a convolution is a convolution with the kernel turned around.
        unmix, unpaint = (
            _channels_last(w.detach().transpose(0, 1).flip(2, 3)) for w in (mix, paint)
        )

        def decode(latents: Tensor) -> Drawn:
            tiles, rows, _ = latents.shape
            hidden = first(latents[..., : self.latent_size])
            features = second(F.silu(hidden))
            if blend:
                templates, to_selectors = blend(latents[..., self.latent_size :])
                features = features + templates
            features = features.view(tiles * rows, *self.grid, -1).permute(0, 3, 1, 2)
            mixed = F.conv2d(F.silu(features), mix, self.mix_bias, padding=1)
            patches = F.conv2d(F.silu(mixed), paint, self.paint_bias, padding=1).sigmoid_()

            def backward(gradient: Tensor) -> Tensor:
                gradient = torch.ops.aten.sigmoid_backward(self._to_patches(gradient), patches)
                gradient = silu_backward(F.conv2d(gradient, unpaint, padding=1), mixed)
                gradient = silu_backward(F.conv2d(gradient, unmix, padding=1), features)
                gradient = gradient.permute(0, 2, 3, 1).reshape(tiles, rows, -1)
                slopes = first.backward(silu_backward(second.backward(gradient), hidden))
                return torch.cat([slopes, to_selectors(gradient)], dim=-1) if blend else slopes

            return self._to_pixels(patches).reshape(tiles, rows, -1), backward

        return decode

    def start_at(self, brightness: float) -> None:
        nn.init.constant_(self.paint_bias, float(torch.tensor(brightness).logit(eps=0.02)))

    def _to_pixels(self, patches: Tensor) -> Tensor:
        """From (N, channels * side^2, down, across) to (N, channels, height, width)."""
        (down, across), (channels, height, width), side = self.grid, self.shape, self.patch
        cells = patches.permute(0, 2, 3, 1).reshape(-1, down, across, channels, side, side)
        canvas = cells.permute(0, 3, 1, 4, 2, 5).reshape(-1, channels, down * side, across * side)
        return canvas[..., :height, :width]

    def _to_patches(self, pixels: Tensor) -> Tensor:
        (down, across), (channels, height, width), side = self.grid, self.shape, self.patch
        canvas = pixels.reshape(-1, channels, height, width)
        if height % side or width % side:
            canvas = F.pad(canvas, (0, -width % side, 0, -height % side))
        cells = canvas.view(-1, channels, down, side, across, side).permute(0, 2, 4, 1, 3, 5)
        return cells.reshape(-1, down, across, channels * side**2).permute(0, 3, 1, 2)


def trunk_grid(shape: Shape, patch: int) -> tuple[int, int]:
    return math.ceil(shape.height / patch), math.ceil(shape.width / patch)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


class PaperDecoders(Decoders):
    """The decoder of Schott et al., one per group, run as grouped transposed convolutions.

    At 28x28 the layers are theirs. For another size the first kernel changes, and the drawing is
    cropped to fit.
    """

    relative_cost = 5

    def __init__(
        self, spec: NetworkSpec, groups: int, latent_size: int, shape: Shape, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.shape = shape
        # A first kernel of k ends as 4 k + 12 pixels.
        seed = tuple(max(1, math.ceil((side - 12) / 4)) for side in (shape.height, shape.width))
        channels = (latent_size, 32, 16, 16, shape.channels)
        self.strides = (1, 2, 2, 1)
        self.weights = nn.ParameterList(
            initial(groups, inputs, outputs, *kernel, fan_in=inputs * math.prod(kernel), rng=rng)
            for inputs, outputs, kernel in zip(
                channels, channels[1:], (seed, (5, 5), (5, 5), (4, 4)), strict=False
            )
        )
        self.norms = nn.ModuleList(_StackedBatchNorm(groups, count) for count in channels[1:-1])
        self.bias = nn.Parameter(torch.zeros(groups, 1, shape.channels, 1, 1))

    def select(self, groups: Tensor) -> Decode:
        weights = [weight.index_select(0, groups).flatten(0, 1) for weight in self.weights]
        bias = self.bias.index_select(0, groups)

        def draw(latents: Tensor) -> Tensor:
            tiles, rows, _ = latents.shape
            maps: Tensor = latents.transpose(0, 1).reshape(rows, -1, 1, 1)
            for depth, (weight, stride) in enumerate(zip(weights, self.strides, strict=True)):
                maps = F.conv_transpose2d(maps, weight, stride=stride, groups=tiles)
                if depth < len(self.norms):
                    maps = _channels_last(F.elu(self.norms[depth](maps, groups)))
            maps = maps[..., : self.shape.height, : self.shape.width].unflatten(1, (tiles, -1))
            return (maps.transpose(0, 1) + bias).sigmoid().flatten(2)

        def decode(latents: Tensor) -> Drawn:
            if self.training:  # torch.func cannot update the running statistics
                return draw(latents), NotImplemented
            drawings, backward = torch.func.vjp(draw, latents)[:2]
            return drawings, lambda gradient: backward(gradient)[0]

        return decode


class _StackedBatchNorm(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(groups, channels))
        self.offset = nn.Parameter(torch.zeros(groups, channels))
        self.register_buffer("mean", torch.zeros(groups, channels))
        self.register_buffer("variance", torch.ones(groups, channels))

    def forward(self, maps: Tensor, groups: Tensor) -> Tensor:
        mean, variance, gain, offset = (
            tensor.index_select(0, groups).flatten()
            for tensor in (self.mean, self.variance, self.gain, self.offset)
        )
        maps = F.batch_norm(maps.float(), mean, variance, gain, offset, training=self.training)
        if self.training:
            self.mean[groups] = mean.view(len(groups), -1)
            self.variance[groups] = variance.view(len(groups), -1)
        return maps
