"""Time per image, training time, memory and accuracy against the number of classes, K."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cyclopts
import numpy as np
import torch
from matplotlib.figure import Figure

import anasyn
from anasyn.report.plots import save_figure
from benchmarks.common import peak_memory, print_machine, print_row
from benchmarks.rivals import NearestNeighbour

MEASURES = ("ms per image", "training (s)", "peak memory (GB)", "accuracy (%)")


def measure(data: Path, method: str, count: int) -> tuple[float, ...]:
    """On a seeded random `count` of the classes."""
    splits = anasyn.load_data(data)[:2]
    classes = np.sort(np.random.default_rng(0).permutation(np.unique(splits[0].labels))[:count])
    train, test = (
        split[torch.from_numpy(np.flatnonzero(np.isin(split.labels, classes)))] for split in splits
    )
    known, unknown = (np.searchsorted(classes, split.labels) for split in (train, test))
    started = time.perf_counter()
    if method == "nearest-neighbour":
        model = NearestNeighbour(train.images / 255, torch.from_numpy(known))
    else:
        model = anasyn.fit(train.images, known, method)
    taken = time.perf_counter() - started
    result = anasyn.evaluate(model, test.images, unknown, batch_size=50)
    return 1000 / result.images_per_second, taken, peak_memory() / 1e9, 100 * result.accuracy


def main(
    data: Path,
    *methods: str,
    classes: tuple[int, ...] = (10, 100, 1623),
    out: Path = Path("docs/pictures/scaling.png"),
) -> None:
    """DATA is an npz file of Omniglot. Each run has its own process, and so its own peak memory."""
    print_machine()
    print_row("method", "K", *MEASURES, header=True)
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    panels = figure.subplots(1, len(MEASURES))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for method in methods or ("atlas", "nearest-neighbour"):
            rows = []
            for count in classes:
                rows.append(pool.submit(measure, data, method, count).result())
                print_row(method, count, *(f"{value:.3g}" for value in rows[-1]))
            for axes, values in zip(panels, zip(*rows, strict=True), strict=True):
                axes.plot(classes, values, "o-", label=method)
    for axes, name in zip(panels, MEASURES, strict=True):
        axes.set(xscale="log", xlabel="classes", title=name)
        axes.set(yscale="log") if name == MEASURES[0] else axes.set_ylim(bottom=0)
    panels[0].legend()
    save_figure(figure, out)


if __name__ == "__main__":
    cyclopts.run(main)
