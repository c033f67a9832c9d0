"""What the benchmarks share."""

import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

RUNS = Path("runs")
"""Where benchmarks keep the rival models that they train. Git ignores it."""


def print_machine(device: str = "cpu") -> None:
    where = platform.machine() if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {where}", flush=True)


def print_row(*cells: object, header: bool = False) -> None:
    """One row of a Markdown table, at once: a benchmark may run for an hour."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def peak_memory() -> int:
    """Of this process, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def percent(share: float, interval: tuple[float, float], digits: int = 1) -> str:
    return "{0:.{3}f} ({1:.{3}f}-{2:.{3}f})".format(*(100 * v for v in (share, *interval)), digits)
