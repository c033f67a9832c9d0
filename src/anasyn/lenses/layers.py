"""Layers of a trained lens. None has a bias, and only a convolution can stretch a distance."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Convolution(nn.Module):
    """Zero-padded, for maps of one size. Any other padding would repeat pixels, and so stretch."""

    def __init__(self, inputs: int, outputs: int, stride: int, size: tuple[int, int]) -> None:
        super().__init__()
        span = max(3, 2 * stride)
        self.stride, self.size, self.padding = stride, size, (span - stride + 1) // 2
        self.kernel = nn.Parameter(torch.zeros(outputs, inputs, span, span))
        height, width = ((side + 2 * self.padding - span) // stride + 1 for side in size)
        self.output_size = height, width

    def forward(self, maps: Tensor) -> Tensor:
        return F.conv2d(maps, self.kernel, stride=self.stride, padding=self.padding)

    def norm_bound(self, kernel: Tensor) -> float:
        """At least the operator norm that this layer has with `kernel`.

        The padded input fits on a torus, so the layer is a submatrix of the circular convolution
        there. The FFT splits that into one small matrix for each frequency (Sedghi et al. 2019).
        """
        grid = [math.ceil((side + 2 * self.padding) / self.stride) for side in self.size]
        spectrum = torch.fft.rfft2(polyphase(kernel.detach().double().cpu(), self.stride), s=grid)
        return spectral_bound(spectrum.permute(2, 3, 0, 1))


def polyphase(kernel: Tensor, stride: int) -> Tensor:
    """The same convolution at stride 1, for maps whose cells of stride x stride are channels."""
    spare = -kernel.shape[-1] % stride
    return F.pixel_unshuffle(F.pad(kernel, (0, spare, 0, spare)), stride)


def spectral_bound(matrices: Tensor) -> float:
    """At least the largest of their spectral norms, in spite of float64's rounding."""
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    return math.sqrt(float(torch.linalg.eigvalsh(wide @ wide.mH).max())) * (1 + 1e-9)


class Fold(nn.Module):
    """The absolute value of every other channel. Unlike ReLU it keeps lengths, and so margins."""

    def forward(self, maps: Tensor) -> Tensor:
        slopes = torch.arange(maps.shape[1], dtype=torch.int64, device=maps.device) % 2 * 2 - 1
        return F.prelu(maps, slopes.to(maps.dtype))


class Largest(nn.Module):
    """Pools 2x2 cells by their maximum."""

    def forward(self, maps: Tensor) -> Tensor:
        is_odd = maps.shape[2] % 2 or maps.shape[3] % 2
        if is_odd or maps.requires_grad or torch.compiler.is_exporting():
            return F.max_pool2d(maps, 2, ceil_mode=True)
        rows = maps[:, :, ::2].maximum(maps[:, :, 1::2])  # torch's pooling also notes the places
        return rows[..., ::2].maximum(rows[..., 1::2])


class Blend(nn.Module):
    """Pools 2x2 cells: half the channels by their sum over 2, and the others by their length.

    It loses less of a distance than the maximum does, so radii are wider behind it.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2] % 2 or maps.shape[3] % 2:
            maps = F.pad(maps, (0, maps.shape[3] % 2, 0, maps.shape[2] % 2))
        signed, unsigned = maps.chunk(2, dim=1)
        lengths = (F.avg_pool2d(unsigned * unsigned, 2) + 1e-12).sqrt()  # finite slopes at zero
        return 2 * torch.cat([F.avg_pool2d(signed, 2), lengths], dim=1)
