"""The processes that `torchrun` starts, working on one job. A process can also run alone."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")

TIMEOUT = timedelta(days=1)
"""A thorough attack on one block can take hours. A dead process is noticed at once."""

_joined = ContextVar("joined", default=False)


@contextmanager
def distributed() -> Iterator[None]:
    """Under `torchrun`, share the work of `fit` and `evaluate` among its processes.

    All must make the same calls, and all get the results. Only the first prints and writes files.
    Outside `torchrun`, this does nothing.
    """
    with ExitStack() as stack:
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            gpus = torch.cuda.device_count()
            if gpus:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
            # NCCL refuses two processes on one GPU. gloo is slower, but takes CUDA tensors too.
            own_gpus = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
            backend = "cpu:gloo,cuda:nccl" if own_gpus else "gloo"
            dist.init_process_group(backend, timeout=TIMEOUT)
            stack.callback(dist.destroy_process_group)
        stack.callback(_joined.reset, _joined.set(dist.is_initialized()))
        if not is_main_process():
            silence = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
            stack.enter_context(redirect_stdout(silence))
            stack.enter_context(redirect_stderr(silence))
        yield


def rank() -> int:
    return dist.get_rank() if _joined.get() else 0


def count() -> int:
    return dist.get_world_size() if _joined.get() else 1


def is_main_process() -> bool:
    return rank() == 0


@contextmanager
def one_per_machine_first() -> Iterator[None]:
    """The other processes enter this block only once each machine's first has left it."""
    first = int(os.environ.get("LOCAL_RANK", 0)) == 0
    if count() > 1 and not first:
        dist.all_reduce(torch.zeros(1))
    yield
    if count() > 1 and first:
        dist.all_reduce(torch.zeros(1))


def from_main(compute: Callable[[], Result]) -> Result:
    """What the first process computes. The others may be on machines that lack its files."""
    holder: list[Any] = [compute() if is_main_process() else None]
    if count() > 1:
        dist.broadcast_object_list(holder)
    result: Result = holder[0]
    return result


def share(tasks: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    """Run each task in one process, and give all of them every result, in order."""
    for first in range(0, len(tasks), count()):
        wave = tasks[first : first + count()]
        results: list[Any] = [wave[rank()]() if rank() < len(wave) else None] * count()
        if count() > 1:
            dist.all_gather_object(results, results[0])
        yield from results[: len(wave)]


def average(tensors: Sequence[Tensor]) -> None:
    """In place, with one message."""
    if count() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / count()
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """In place."""
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(copy := tensor.contiguous(), src=0)
        tensor.copy_(copy)
