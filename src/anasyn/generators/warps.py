"""A smooth warp after any decoder, so that no group has to learn shifts and slants by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.generators.decoders import Decode, Drawn


class Warp(nn.Module):
    """The first `size` dimensions of a latent bend the drawing. All groups bend alike.

    Each dimension moves pixels along one axis by one polynomial of their place: 2 dimensions
    shift, 6 are affine, and 12 are quadratic.
    """

    LARGEST = 12
    AMOUNT = 0.06
    """The first standard deviation of a move, where an image spans 2."""

    places: Tensor
    flows: Tensor

    def __init__(self, size: int, shape: Shape) -> None:
        super().__init__()
        self.size, self.shape = size, shape
        y, x = torch.meshgrid(
            *((2 * torch.arange(side) + 1) / side - 1 for side in shape[1:]), indexing="ij"
        )
        terms = torch.stack([x**0, 1.5 * x, 1.5 * y, 2 * x * y, 2 * x * x - 0.5, 2 * y * y - 0.5])
        flows = terms[:, None, :, :, None] * torch.eye(2)[:, None, None]  # term, axis, y, x, axis
        self.register_buffer("places", torch.stack([x, y], dim=-1).flatten(), persistent=False)
        self.register_buffer("flows", flows.flatten(0, 1).flatten(1)[:size], persistent=False)
        self.amounts = nn.Parameter(torch.ones(size))

    def after(self, decode: Decode) -> Decode:
        flows = self.AMOUNT * self.amounts[:, None] * self.flows

        def warped(latents: Tensor) -> Drawn:
            drawings, backward = decode(latents)
            canvas = drawings.reshape(-1, *self.shape).to(latents.dtype)
            grid = (latents[..., : self.size] @ flows + self.places).view(-1, *self.shape[1:], 2)
            bent = F.grid_sample(canvas, grid, padding_mode="border", align_corners=False)

            def both(gradient: Tensor) -> Tensor:
                at_canvas, at_grid = torch.ops.aten.grid_sampler_2d_backward(
                    gradient.reshape(bent.shape), canvas, grid, 0, 1, False, [True, True]
                )  # bilinear, with the border repeated
                bending = at_grid.reshape(*latents.shape[:2], -1) @ flows.detach().T
                padding = 0, latents.shape[2] - self.size
                return backward(at_canvas.view(drawings.shape)) + F.pad(bending, padding)

            return bent.view(drawings.shape), both

        return warped
