"""Small operations on tensors that several layers need."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from anasyn.seeds import stream


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The inner product along the last axis. The other axes broadcast."""
    return (first * second).sum(dim=-1)


def full_precision(beside: Tensor) -> torch.autocast:
    """Switch autocast off on this tensor's device."""
    return torch.autocast(beside.device.type, enabled=False)


def digest(tensors: Iterable[Tensor], description: object = None) -> str:
    """A fingerprint of the tensors' bytes and of `repr(description)`."""
    total = hashlib.sha256(repr(description).encode())
    for tensor in tensors:
        total.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def principal_axes(centred: Tensor, count: int) -> Tensor:
    """(values, count), orthonormal: a few rounds of subspace iteration from a fixed start."""
    axes = torch.randn(centred.shape[1], count, generator=stream("axes")).to(centred.device)
    for _ in range(3):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes
