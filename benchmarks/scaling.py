"""Time per image, training time, memory and accuracy against the number of classes, K."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cyclopts
import numpy as np
import torch
from matplotlib.figure import Figure

import anasyn
from anasyn.configs import config_type
from anasyn.data.splits import Split
from anasyn.report.figures import save_figure
from benchmarks.common import (
    PICTURES,
    RUNS,
    evaluate,
    peak_memory,
    print_machine,
    print_row,
    trained,
)
from benchmarks.rivals import NearestNeighbour

METHODS = ("shortlist", "flat", "tree", "code", "latent", "atlas", "nearest-neighbour")
MEASURES = ("ms per image", "training (s)", "peak memory (GB)", "accuracy (%)")
SEARCHES = 500_000
"""The flat model gets as many test images as this many searches allow, and the others `IMAGES`."""
IMAGES = 2000


def subset(data: Path, count: int) -> tuple[Split, Split]:
    """A seeded random `count` of the classes."""
    train, test, _ = anasyn.load_data(data)
    classes = np.random.default_rng(0).permutation(np.unique(train.labels))[:count]
    kept = (torch.from_numpy(np.flatnonzero(np.isin(s.labels, classes))) for s in (train, test))
    return train[next(kept)], test[next(kept)]


def measure(data: Path, method: str, count: int, updates: int | None) -> tuple[list[float], str]:
    """The measures, and a remark. Flat and shortlist are one `eabs` model under two searches."""
    (train, test), limit, remark = subset(data, count), IMAGES, ""
    if method == "nearest-neighbour":
        started = time.perf_counter()
        targets = torch.from_numpy(np.unique(train.labels, return_inverse=True)[1])
        model, taken = NearestNeighbour(train.images / 255, targets), time.perf_counter() - started
    else:
        model, taken = trained(
            train, config_type("eabs" if method in METHODS[:2] else method)(updates=updates)
        )
    if method == "flat":
        limit = min(IMAGES, SEARCHES // count)
        short = evaluate(model, test, limit=limit)
        model = model.with_search(shortlist="all")
    result = evaluate(model, test, limit=limit, batch_size=50)
    if method == "flat":
        ratio = short.images_per_second / result.images_per_second
        remark = (
            f"on these, the shortlist has {100 * short.accuracy:.1f}, {ratio:.0f} times as fast"
        )
    figures = [1000 / result.images_per_second, taken, peak_memory() / 1e9, 100 * result.accuracy]
    return [*figures, result.searches_per_image or 0, len(result.labels)], remark


def main(
    data: Path,
    *methods: str,
    classes: tuple[int, ...] = (10, 100, 1623),
    updates: int | None = None,
) -> None:
    """DATA is an npz file of Omniglot. Each run has its own process, and so its own peak memory.

    The plot has the latest figures of every method that has been run.
    """
    print_machine()
    print_row("method", "K", *MEASURES, "searches", "images", "", header=True)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for method in methods or METHODS:
            for count in classes:
                values, remark = pool.submit(measure, data, method, count, updates).result()
                (RUNS / f"scaling-{method}-{count}.json").write_text(json.dumps([count, *values]))
                print_row(
                    method,
                    count,
                    *(f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in values),
                    remark,
                )

    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplots(1, len(MEASURES))
    for method in METHODS:
        files = RUNS.glob(f"scaling-{method}-*.json")
        if rows := sorted(json.loads(file.read_text()) for file in files):
            counts, *columns = zip(*rows, strict=True)
            for axes, values in zip(panels, columns, strict=False):
                axes.plot(counts, values, "o-", label=method, markersize=4)
    for axes, name in zip(panels, MEASURES, strict=True):
        axes.set(xscale="log", xlabel="classes", title=name)
        axes.set(yscale="log") if name == MEASURES[0] else axes.set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, PICTURES / "scaling.png")


if __name__ == "__main__":
    cyclopts.run(main)
