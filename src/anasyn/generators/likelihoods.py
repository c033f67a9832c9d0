"""How far a drawing is from an image."""

from torch import Tensor

from anasyn.tensors import dot

THRESHOLD = 0.5


def squared_error(drawings: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """The error, summed over pixels, and half its gradient at the drawings."""
    residuals = drawings - images
    return dot(residuals, residuals), residuals


def threshold(images: Tensor) -> Tensor:
    """Binary ABS's input. The step has no useful gradient, so gradients pass straight through."""
    return (images > THRESHOLD).to(images.dtype) + (images - images.detach())
