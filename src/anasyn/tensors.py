"""Small operations on tensors that several layers need."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE_PRODUCT = 5_000_000
"""Multiplications, below which oneDNN's call costs more than it saves."""


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The inner product along the last axis. The other axes broadcast."""
    return (first * second).sum(dim=-1)


def all_dots(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second.T`.

    A large one runs as a 1x1 convolution, because torch gives those to oneDNN. MKL, which gets
    its products, leaves AVX-512 unused on AMD processors, and runs at under half the rate.
    oneDNN takes half a millisecond to compile each new shape.
    """
    is_traced = torch.compiler.is_compiling()
    if is_traced or first.numel() * len(second) < LARGE_PRODUCT or not _suits_onednn(first):
        return first @ second.T
    cells, kernels = first.contiguous()[None, :, None], second.contiguous()[:, None, None]
    # The dilation changes no value. Without it, torch keeps to MKL when it has one thread.
    return F.conv2d(cells.movedim(3, 1), kernels.movedim(3, 1), dilation=2)[0, :, :, 0].T


def _suits_onednn(matrix: Tensor) -> bool:
    is_on = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return is_on and matrix.device.type == "cpu" and matrix.dtype == torch.float32


def full_precision(beside: Tensor) -> AbstractContextManager[object]:
    """Switch autocast off on this tensor's device. Doing so takes time, even if it is off."""
    kind = beside.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Arithmetic that does not depend on the user's default dtype, and that repeats on a GPU.

    A GPU's fastest kernels add in no fixed order, and cuDNN rounds to TF32 unless told not to.
    """
    with ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if device.type == "cuda":
            mode, convolutions = torch.get_deterministic_debug_mode(), torch.backends.cudnn.conv  # type: ignore[attr-defined]
            stack.callback(torch.set_deterministic_debug_mode, mode)
            torch.set_deterministic_debug_mode(max(mode, 1))
            memory: Any = torch.utils.deterministic
            for owner, name, value in (
                (convolutions, "fp32_precision", "ieee"),
                (memory, "fill_uninitialized_memory", False),
            ):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def digest(tensors: Iterable[Tensor], description: object = None) -> str:
    """A checksum of the tensors' bytes and of `repr(description)`."""
    total = hashlib.sha256(repr(description).encode())
    for tensor in tensors:
        total.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()
