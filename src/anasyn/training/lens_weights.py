"""A trained lens's first weights, and the constraints under which training moves them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anasyn.generators.likelihoods import Photo
from anasyn.lenses.layers import Convolution, polyphase
from anasyn.lenses.trained import TrainedLens
from anasyn.specs import LikelihoodSpec
from anasyn.training.chart_starts import SHARPER, principal_axes

COLOUR_SHARE = 0.4
"""Of a first kernel, against its grey part. Edges are mostly in brightness."""
LIGHT_SHARE = 0.3
"""The mean colour starts at this share of the features' length."""


class UnitNorm(nn.Module):
    """Divides a kernel by an estimate of its layer's norm. That is too low, and proves nothing.

    The estimate is by power iteration at a few frequencies, and goes on from the last update's.
    """

    SHARPNESS = 40
    """Of the soft maximum over frequencies, which presses on all the highest peaks at once."""

    waves: Tensor
    """(frequencies, 1, taps), complex as pairs."""
    probes: Tensor
    """(frequencies, inputs), complex as pairs."""

    def __init__(self, layer: Convolution, rng: torch.Generator) -> None:
        super().__init__()
        self.stride = layer.stride
        _, inputs, side, _ = polyphase(layer.kernel, layer.stride).shape
        impulses = torch.eye(side**2).view(-1, side, side)
        waves = torch.fft.rfft2(impulses, s=(2 * side + 2,) * 2).flatten(1).T[:, None]
        self.register_buffer("waves", torch.view_as_real(waves.contiguous()), persistent=False)
        self.register_buffer("probes", torch.randn(len(waves), inputs, 2, generator=rng))
        for _ in range(8):  # until the estimate has settled
            self(layer.kernel)

    def forward(self, kernel: Tensor) -> Tensor:
        # (outputs, inputs * taps)
        matrix = polyphase(kernel, self.stride).flatten(1).to(torch.complex64)
        waves, probes = torch.view_as_complex(self.waves), torch.view_as_complex(self.probes)
        with torch.no_grad():
            for _ in range(2):
                back = (probes[..., None] * waves).flatten(1) @ matrix.T @ matrix
                probes.copy_((back.view(*probes.shape, -1) * waves.conj()).sum(2))
                self.probes /= self.probes.norm(dim=(1, 2), keepdim=True) + 1e-30
        outputs = (probes[..., None] * waves).flatten(1) @ matrix.T
        gains = torch.view_as_real(outputs).square().sum((1, 2))
        return kernel / (gains @ (self.SHARPNESS * gains.detach().log()).softmax(0)).sqrt()


class Orthonormal(nn.Module):
    """inv(chol(W W')) W."""

    def forward(self, rows: Tensor) -> Tensor:
        identity = torch.eye(len(rows), dtype=torch.float64, device=rows.device)
        lower = torch.linalg.cholesky_ex((rows @ rows.T).double() + 1e-6 * identity).L
        inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
        return inverse.float() @ rows


@contextmanager
def constrained(lens: TrainedLens, rng: torch.Generator) -> Iterator[None]:
    """Inside this block, no weights can make the lens stretch by much."""
    for layer in lens.layers:
        parametrize.register_parametrization(layer, "kernel", UnitNorm(layer, rng))
    parametrize.register_parametrization(lens, "axes", Orthonormal())
    yield
    for owner, name in [*((layer, "kernel") for layer in lens.layers), (lens, "axes")]:
        parametrize.remove_parametrizations(owner, name)
    for weight in lens.parameters():
        weight.data = weight.data.half().float()


@torch.no_grad()
def start_kernels(lens: TrainedLens, rng: torch.Generator) -> None:
    for depth, layer in enumerate(lens.layers):
        if depth:
            nn.init.orthogonal_(layer.kernel, generator=rng)
        else:
            layer.kernel.copy_(_edge_detectors(layer.kernel.shape, rng))


@torch.no_grad()
def start_axes(lens: TrainedLens, images: Tensor, dimming: float) -> None:
    """From the principal axes of these images' features, under a window narrower than its own."""
    some = images[:100]
    lens.dimming.fill_(dimming)
    lens.level.copy_((lens.features(some).norm(dim=1).mean() + 1e-3).half())
    lens.tint.fill_(1)
    if lens.light:
        colours = lens.features(some)[:, -1 - lens.shape.channels : -1].norm(dim=1).mean()
        lens.tint.copy_((LIGHT_SHARE * lens.level / colours).clamp(max=1))
    lens.dimming.add_(float(bool(lens.layers) and not lens.averages))
    features = torch.cat([F.normalize(lens.features(part)) for part in images.split(100)])
    unconstrained = lens.get_parameter("parametrizations.axes.original")
    if lens.layers:
        unconstrained.copy_(principal_axes(features, len(lens.axes)).T)
    else:
        unconstrained.copy_(_sharp_axes(lens, features))
    lens.dimming.fill_(dimming)


def _sharp_axes(lens: TrainedLens, features: Tensor) -> Tensor:
    """For a linear lens, axes that are nearly blind to shading and to the border."""
    photo = Photo(LikelihoodSpec(likelihood="photo", **SHARPER), lens.shape)
    pixels = lens.shape.pixels

    def detail(rows: Tensor) -> Tensor:
        return torch.cat([photo.detail(rows[:, :pixels]), rows[:, pixels:]], dim=1)

    axes = principal_axes(F.normalize(detail(features)), len(lens.axes)).T
    (filters,) = torch.func.vjp(detail, axes)[1](axes)
    orthonormal: Tensor = torch.linalg.qr(filters.T).Q
    return orthonormal.T


def _edge_detectors(shape: torch.Size, rng: torch.Generator) -> Tensor:
    """Random, tapered and summing to zero."""
    outputs, inputs, side, _ = shape
    taper = torch.sin(math.pi * (torch.arange(side) + 0.5) / side)
    taper = taper * taper[:, None]
    noise = torch.randn(outputs, 1 + inputs, side, side, generator=rng)
    kernel = (noise[:, :1] + COLOUR_SHARE * noise[:, 1:]) * taper
    kernel -= taper * kernel.sum((2, 3), keepdim=True) / taper.sum()
    return F.normalize(kernel.flatten(1)).view_as(kernel)
