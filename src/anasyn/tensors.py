"""Small operations on tensors that several layers need."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The inner product along the last axis. The other axes broadcast."""
    return (first * second).sum(dim=-1)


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
