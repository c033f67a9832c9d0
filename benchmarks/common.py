"""What the benchmarks share."""

import functools
import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import anasyn
from anasyn.configs import Config
from anasyn.data.labels import find_classes, positions_in
from anasyn.data.splits import Split
from anasyn.tensors import digest

RUNS = Path("runs")
"""Where benchmarks keep the models that they train. Git ignores it. Delete it to retrain them."""
PICTURES = Path("docs/pictures")
BRIEF = anasyn.Preset(steps=10, rivals=2, restarts=0, queries=1, checked=1, exhaustive=False)
"""An attack for comparing variants with each other, and with nothing else."""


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


load_data = functools.cache(anasyn.load_data)


def trained(data: Split, config: Config) -> tuple[Any, float]:
    """A model and the seconds that it took to train, from `RUNS` if it has been trained before."""
    path = RUNS / f"{config.name}-{digest((), (data.digest(), config))[:12]}.safetensors"
    if not path.exists():
        RUNS.mkdir(exist_ok=True)
        started = time.perf_counter()
        anasyn.fit(data.images, data.labels, config, groups=data.groups).save(path)
        path.with_suffix(".seconds").write_text(str(time.perf_counter() - started))
    return anasyn.load(path), float(path.with_suffix(".seconds").read_text())


def evaluate(module: nn.Module, test: Split, *attacks: str, **options: Any) -> anasyn.Evaluation:
    """A rival's logits follow the sorted classes."""
    labels = test.labels
    if not isinstance(module, anasyn.Classifier):
        labels = positions_in(find_classes(labels)[0], labels)
    return anasyn.evaluate(module, test.images, labels, attacks, **options)


def robust(module: nn.Module, test: Split, threat: str, limit: int, **options: Any) -> str:
    """A table's cell: robust accuracy, any proved accuracy, and any checks that were flagged."""
    (result,) = evaluate(module, test, threat, limit=limit, **options).attacks
    proved = (
        "" if result.proved_accuracy is None else f", {100 * result.proved_accuracy:.1f} proved"
    )
    flags = "".join(f", `{check.name}`" for check in result.checks if check.flagged)
    return percent(result.robust_accuracy, result.interval) + proved + flags
