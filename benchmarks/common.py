"""What the benchmarks share."""

import functools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn

import anasyn
from anasyn.configs import Config
from anasyn.data.datasets import Dataset
from anasyn.data.images import to_unit
from anasyn.data.labels import find_classes, positions_in
from anasyn.data.splits import Split
from anasyn.tensors import digest
from benchmarks.tables import percent

RUNS = Path("runs")
"""Where benchmarks keep the models that they train. Git ignores it."""
PICTURES = Path("docs/pictures")
BRIEF = anasyn.Preset(steps=10, rivals=2, restarts=0, queries=1, checked=1, exhaustive=False)
"""An attack for comparing variants with each other, and with nothing else."""
MIN_SECONDS = 2
CNN_BATCH = 128
"""The size at which the CNN is fastest on a CPU."""
AS_SHIPPED = "the models as shipped"
PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
"""Code for a child's own peak memory in kB: the one that wait4 reports starts at its parent's."""


def data_path(name: str) -> Path | None:
    """The folder or file of that name, with any ending, in $ANASYN_DATA."""
    folder = Path(os.environ.get("ANASYN_DATA", "."))
    return next((path for path in sorted(folder.glob(f"{name}*")) if path.stem == name), None)


@functools.cache
def load_data(name: str) -> Dataset:
    return anasyn.load_data(data_path(name) or name)


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def rate(function: Callable[[], object], count: int) -> float:
    """`count` over the median seconds of a call. The first, which may compile, is not timed."""
    function()
    times = [seconds(function)]
    while sum(times) < MIN_SECONDS:
        times.append(seconds(function))
    return count / median(times)


def images_per_second(module: nn.Module, images: torch.Tensor) -> float:
    """From pixels in memory to labels."""
    return rate(lambda: labels_of(module, images), len(images))


def labels_of(module: nn.Module, images: torch.Tensor) -> object:
    if isinstance(module, anasyn.Classifier):
        return module.predict(images)
    at_once = CNN_BATCH if images.is_cpu else len(images)
    with torch.inference_mode():
        labels = [module(to_unit(some)).argmax(1) for some in images.split(at_once)]
        return torch.cat(labels).cpu().numpy()


def peak_memory() -> int:
    """Of this process, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def process(*arguments: object, status: int = 0) -> tuple[float, float, bytes]:
    """Seconds, peak memory in MB (on Linux), and output of Python with these arguments."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, ending, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(ending) == status, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


def training_code() -> list[Path]:
    """Every source file that can change a trained model."""
    files = sorted(Path(anasyn.__file__).parent.rglob("*.py"))
    return [file for file in files if file.parent.name not in ("cli", "report")]


def cached(name: str, recipe: object, train: Callable[[Path], None]) -> tuple[Path, float]:
    """The file that `train` writes, and its seconds. Any change to the code trains it again."""
    key = digest((), (recipe, [file.read_bytes() for file in training_code()]))
    path = RUNS / f"{name}-{key[:12]}.safetensors"
    if not path.with_suffix(".seconds").exists():
        RUNS.mkdir(exist_ok=True)
        taken = seconds(lambda: train(path))
        path.with_suffix(".seconds").write_text(str(taken))
    return path, float(path.with_suffix(".seconds").read_text())


def trained(data: Split, config: Config, seed: int = 0) -> tuple[Any, float]:
    """A model, and the seconds that it took to train."""

    def train(path: Path) -> None:
        anasyn.fit(data.images, data.labels, config, groups=data.groups, seed=seed).save(path)

    path, taken = cached(config.name, (data.digest(), config, seed), train)
    return anasyn.load(path), taken


def budget(model: anasyn.Classifier) -> str:
    lens = getattr(model.config, "lens", None)
    return f"{model.config.updates:,} updates" + f", with the lens `{lens}`" * bool(lens)


def evaluate(module: nn.Module, test: Split, *attacks: str, **options: Any) -> anasyn.Evaluation:
    """On the whole split, so that all models get the same images. A rival's classes are sorted."""
    labels = test.labels
    if not isinstance(module, anasyn.Classifier):
        labels = positions_in(find_classes(labels)[0], labels)
    return anasyn.evaluate(module, test.images, labels, attacks, include_seen=True, **options)


def accuracy(evaluation: anasyn.Evaluation, digits: int = 1) -> dict:
    return percent(evaluation.accuracy, evaluation.interval, digits)


def proved_radii(model: anasyn.Classifier, test: Split) -> np.ndarray:
    """In L2. A wrong answer's radius counts as 0."""
    return (model.predict(test.images) == test.labels) * model.certify(test.images)


def attacked(module: nn.Module, test: Split, threat: str, limit: int, **options: Any) -> list[Any]:
    """Three cells: robust accuracy, any proved accuracy, and any checks that were flagged."""
    (result,) = evaluate(module, test, threat, limit=limit, **options).attacks
    return [
        percent(result.robust_accuracy, result.interval),
        None if result.proved_accuracy is None else percent(result.proved_accuracy),
        ", ".join(f"`{check.name}`" for check in result.checks if check.flagged),
    ]
