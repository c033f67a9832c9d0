"""Two small things that torch lacks a typed name for."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The inner product along the last axis. The other axes broadcast."""
    return (first * second).sum(dim=-1)


def digest(tensors: Iterable[Tensor], description: object = None) -> str:
    """A fingerprint of the tensors' bytes and of `repr(description)`."""
    total = hashlib.sha256(repr(description).encode())
    for tensor in tensors:
        total.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()
