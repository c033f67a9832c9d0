"""The trained lenses: linear, for shapes, and for textures."""

import copy
import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.lenses.base import Lens, sum_error
from anasyn.lenses.layers import Blend, Convolution, Fold, Largest, spectral_bound
from anasyn.specs import LensSpec
from anasyn.tensors import all_dots


class TrainedLens(Lens):
    """Each channel less its mean, then convolutions, a window that dims the border, and axes.

    With no bias anywhere, dimming an image only shortens its point. The linear lens has no
    convolutions, and that for textures averages its maps. With `light`, the mean colour and a
    constant join the features, so that charts through zero can tell brightness apart after all.
    """

    border: Tensor
    """(height, width) of the last maps: each cell's squared distance from the middle."""
    level: Tensor
    """The constant."""

    def __init__(self, spec: LensSpec, shape: Shape) -> None:
        super().__init__()
        self.shape, self.light, self.averages = shape, spec.light, spec.lens == "textures"
        self.convolutions, self.activations = nn.ModuleList(), nn.ModuleList()
        channels, size = shape.channels, shape[1:]
        for outputs, stride, pools in _plan(spec, shape):
            self.convolutions.append(convolution := Convolution(channels, outputs, stride, size))
            channels, size = outputs, convolution.output_size
            if pools and max(size) > spec.min_grid:
                size = math.ceil(size[0] / 2), math.ceil(size[1] / 2)
                blends = spec.pooling == "blend"
                self.activations.append(Blend() if blends else Largest())
            else:
                self.activations.append(Fold())
        rows, columns = (torch.linspace(-1, 1, side, device="cpu").square() for side in size)
        border = rows[:, None] + columns
        self.register_buffer("border", border - border.min(), persistent=False)
        self.register_buffer("level", torch.zeros(()))
        self.dimming, self.tint = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        features = channels * (1 if self.averages else border.numel())
        features += spec.light * (shape.channels + 1)
        self.axes = nn.Parameter(torch.zeros(min(spec.dimensions, features), features))
        self.error_factors: list[float] = []

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images) @ self.axes.T

    def features(self, images: Tensor) -> Tensor:
        *_, features = self._stages(images)
        return features

    @torch.no_grad()
    def exact(self) -> Self:
        lens = copy.deepcopy(self).double().requires_grad_(False)
        lens.tint.clamp_(-1, 1)
        factors = [sum_error(0)]  # for taking out the means
        for layer in lens.layers:
            # Shrinking the colour and the constant too only scales the points.
            stretch = max(1.0, layer.norm_bound(layer.kernel))
            for weight in (layer.kernel, lens.tint, lens.level):
                weight.div_(stretch)
            summing = sum_error(layer.kernel[0].numel()) * layer.norm_bound(layer.kernel.abs())
            factors.append(summing + sum_error(0))  # the second term is the activation's
        lens.axes.div_(max(1.0, spectral_bound(lens.axes)))
        averaging = sum_error(lens.border.numel() * lens.averages)
        projecting = sum_error(lens.axes.shape[1]) * spectral_bound(lens.axes.abs())
        lens.error_factors = [*factors, averaging, projecting]
        return lens

    def with_errors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each stage adds an error in proportion to its input's length, and none stretches one."""
        errors = images.new_zeros(len(images))
        for factor, stage in zip(self.error_factors, self._stages(images), strict=True):
            errors += factor * torch.linalg.vector_norm(stage.detach(), dim=[*range(1, stage.ndim)])
        in_colour = sum_error(0) * math.sqrt(self.shape.pixels) * self.light
        return all_dots(stage, self.axes), errors + in_colour

    @property
    def error_growth(self) -> float:
        return sum(self.error_factors)

    @property
    def matrix(self) -> Tensor | None:
        if self.convolutions:
            return None
        channels, pixels = self.shape.channels, self.shape.pixels
        window = self._window().flatten()
        rows: Tensor = self.axes[:, :pixels].unflatten(1, (channels, -1)) * window
        rows = rows - rows.mean(2, keepdim=True)
        if self.light:
            rows = rows + self.tint * self.axes[:, pixels:-1, None] / math.sqrt(len(window))
        return rows.flatten(1).T

    def longest_point(self) -> float:
        grey = self.axes.new_full((1, self.shape.pixels), 0.5)
        return float(self(grey).norm()) + math.sqrt(self.shape.pixels) / 2

    def contrasts(self, images: Tensor) -> Tensor:
        """The length of each flat image, less each channel's mean."""
        planes = images.unflatten(1, (self.shape.channels, -1))
        lengths: Tensor = (planes - planes.mean(2, keepdim=True)).flatten(1).norm(dim=1)
        return lengths

    @property
    def layers(self) -> list[Convolution]:
        return [layer for layer in self.convolutions if isinstance(layer, Convolution)]

    def _window(self) -> Tensor:
        """A weight in (0, 1] for each cell of the last maps."""
        return (-self.dimming.abs() * self.border).exp()

    def _stages(self, images: Tensor) -> Iterator[Tensor]:
        """What goes into each step: the images, maps (images, channels, h, w), and features."""
        yield images
        maps = images.unflatten(1, self.shape)
        # A float32 mean could be off by more than a faint texture's whole margin.
        means = maps.mean((2, 3), keepdim=True, dtype=torch.float64).to(maps.dtype)
        maps = (maps - means).contiguous(memory_format=torch.channels_last)
        for convolution, activation in zip(self.convolutions, self.activations, strict=True):
            yield maps
            maps = activation(convolution(maps))
        yield maps
        cells = (maps * self._window()).flatten(2)
        features = cells.sum(2) / math.sqrt(cells.shape[2]) if self.averages else cells.flatten(1)
        if self.light:  # the mean colour is orthogonal to all that the maps were made from
            colours = (means.flatten(1) - 0.5) * math.sqrt(self.shape.height * self.shape.width)
            constant = self.level.expand(images.shape[0], 1)
            # Expanded first, because ONNX Runtime prints warnings for a clamped constant.
            tints = self.tint.expand_as(colours).clamp(-1, 1)
            features = torch.cat([features, tints * colours, constant], dim=1)
        yield features


def _plan(spec: LensSpec, shape: Shape) -> list[tuple[int, int, bool]]:
    """For each convolution: its channels, its stride, and whether it is pooled."""
    width, stride = spec.width, min(spec.stride, shape.height, shape.width)
    return {
        "linear": [],
        "shapes": [
            (math.ceil(0.75 * width), stride, False),
            (width, 1, True),
            (2 * width, 1, True),
        ],
        "textures": [(math.ceil(width / 2), stride, True), (width, 1, True), (2 * width, 1, False)],
    }[spec.lens]
