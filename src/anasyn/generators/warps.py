"""A smooth warp after any decoder, so that no group has to learn shifts and slants by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.decoders import Decode, Drawn


class Warp(nn.Module):
    """The first `size` dimensions of a latent bend the drawing. All groups bend alike.

    Each dimension moves pixels along one axis by one function of their place: 2 dimensions shift,
    6 are affine, 12 are quadratic, and the rest are waves of up to two periods.
    """

    AFFINE_SIZE, MAX_SIZE = 6, 30
    BENDING = 0.25
    """The amount of each move beyond the affine ones. It is not learned: it would fall to zero
    before the encoder had found out how to use the move."""

    places: Tensor
    flows: Tensor

    def __init__(self, size: int, amount: float, shape: Shape) -> None:
        super().__init__()
        self.size, self.amount, self.shape = size, amount, shape
        sides = ((2 * torch.arange(n, device="cpu") + 1) / n - 1 for n in shape[1:])
        y, x = torch.meshgrid(*sides, indexing="ij")
        # The factors give the terms moves of a like size, and the squares a mean near zero.
        terms = torch.stack([x**0, 1.5 * x, 1.5 * y, 2 * x * y, 2 * x * x - 0.5, 2 * y * y - 0.5])
        waves = [
            (i * torch.pi * (x + 1) / 2).cos() * ((order - i) * torch.pi * (y + 1) / 2).cos()
            for order in (3, 4)
            for i in range(order + 1)
        ]
        terms = torch.cat([terms, torch.stack(waves)])
        axes = torch.eye(2, device="cpu")[:, None, None]
        flows = terms[:, None, :, :, None] * axes  # (term, axis, y, x, axis)
        self.register_buffer("places", torch.stack([x, y], dim=-1).flatten(), persistent=False)
        self.register_buffer("flows", flows.flatten(0, 1).flatten(1)[:size], persistent=False)
        self.amounts = nn.Parameter(
            torch.where(torch.arange(size) < self.AFFINE_SIZE, 1, self.BENDING)
        )

    def after(self, decode: Decode) -> Decode:
        affine, bending = self.amounts.tensor_split([self.AFFINE_SIZE])
        flows = self.amount * torch.cat([affine, bending.detach()])[:, None] * self.flows

        def warped(latents: Tensor) -> Drawn:
            drawings, backward = decode(latents)
            canvas = drawings.reshape(-1, *self.shape).to(latents.dtype)
            grid = (latents[..., : self.size] @ flows + self.places).view(-1, *self.shape[1:], 2)
            bent = resample(canvas, grid)

            def both(gradient: Tensor) -> Tensor:
                at_canvas, at_grid = _resample_backward(gradient.reshape(bent.shape), canvas, grid)
                bending = at_grid.reshape(*latents.shape[:2], -1) @ flows.detach().T
                padding = 0, latents.shape[2] - self.size
                return backward(at_canvas.view(drawings.shape)) + F.pad(bending, padding)

            return bent.reshape(drawings.shape), both

        return warped


def resample(canvas: Tensor, grid: Tensor) -> Tensor:
    """Bilinear, with the border repeated. On a GPU, only a gather's backward pass repeats."""
    if canvas.device.type == "cuda" and torch.is_grad_enabled():
        corners, weights, _ = _corners(grid, *canvas.shape[2:])
        return (_gathered(canvas, corners) * weights[:, None]).sum(2).view_as(canvas)
    return F.grid_sample(canvas, grid, padding_mode="border", align_corners=False)


def _resample_backward(gradient: Tensor, canvas: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """torch's own kernel is fastest, but does not repeat on a GPU, and may have no derivative."""
    if canvas.device.type != "cuda" and not torch.is_grad_enabled():
        kernel = torch.ops.aten.grid_sampler_2d_backward
        return kernel(gradient, canvas, grid, 0, 1, False, [True, True])  # type: ignore[no-any-return]
    corners, weights, slopes = _corners(grid, *canvas.shape[2:])
    gradient = gradient.flatten(2)[:, :, None]  # (N, channels, 1, pixels)
    shares = (gradient * weights[:, None]).flatten(2)
    places = corners.flatten(1)[:, None].expand_as(shares)
    at_canvas = torch.zeros_like(canvas.flatten(2)).scatter_add(2, places, shares)
    return at_canvas, ((gradient * _gathered(canvas, corners)).sum(1)[..., None] * slopes).sum(1)


def _corners(grid: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels round each place (N, 4, places), their weights, and those weights' gradients."""
    axes = []
    for coordinates, side in zip(grid.flatten(1, 2).unbind(2), (width, height), strict=True):
        place = ((coordinates + 1) * side - 1) / 2
        slope = ((place > 0) & (place < side - 1)) * (side / 2)
        place = place.clamp(0, side - 1)
        low, share = place.long(), place.frac()
        axes.append([(low, 1 - share, -slope), ((low + 1).clamp(max=side - 1), share, slope)])
    parts = [
        (width * y + x, down * across, torch.stack([down * dx, dy * across], dim=-1))
        for y, down, dy in axes[1]
        for x, across, dx in axes[0]
    ]
    corners, weights, slopes = (torch.stack(part, dim=1) for part in zip(*parts, strict=True))
    return corners, weights, slopes


def _gathered(canvas: Tensor, corners: Tensor) -> Tensor:
    """(N, channels, 4, places)."""
    places = corners.flatten(1)[:, None].expand(-1, canvas.shape[1], -1)
    return torch.unflatten(canvas.flatten(2).gather(2, places), 2, (4, -1))
