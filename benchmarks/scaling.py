"""Time per image, training time, memory and accuracy against the number of classes, K."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import cyclopts
import numpy as np
import torch
from matplotlib.figure import Figure

from anasyn.configs import config_type
from anasyn.data.splits import Split
from anasyn.report.figures import save_figure
from anasyn.rivals.neighbours import NearestNeighbour
from benchmarks.common import (
    PICTURES,
    budget,
    evaluate,
    load_data,
    peak_memory,
    trained,
)
from benchmarks.tables import Table, percent

METHODS = ("shortlist", "flat", "tree", "code", "latent", "atlas", "nearest-neighbour")
MEASURES = ("ms per image", "training (s)", "peak memory (GB)", "accuracy")
SEARCHES = 500_000
"""The flat model gets as many test images as this many searches allow, and the others `IMAGES`."""
IMAGES = 2000


def subset(count: int) -> tuple[Split, Split]:
    """A seeded random `count` of the classes."""
    train, test, _ = load_data("omniglot")
    classes = np.random.default_rng(0).permutation(np.unique(train.labels))[:count]
    kept = (torch.from_numpy(np.flatnonzero(np.isin(s.labels, classes))) for s in (train, test))
    return train[next(kept)], test[next(kept)]


def measure(method: str, count: int, updates: int | None) -> tuple[list, str]:
    """A row's cells, and its budget. Flat and shortlist are one `eabs` model under two searches."""
    train, test = subset(count)
    if method == "nearest-neighbour":
        started = time.perf_counter()
        class_ids = torch.from_numpy(np.unique(train.labels, return_inverse=True)[1])
        model = NearestNeighbour(train.images, class_ids)
        taken = time.perf_counter() - started
    else:
        kind = config_type("eabs" if method in METHODS[:2] else method)
        fixed = {"lens": "subspace"} if method == "atlas" else {}
        model, taken = trained(train, kind(updates=updates, **fixed))
    spent = "no training" if method == "nearest-neighbour" else budget(model)
    model = model.with_search(shortlist="all") if method == "flat" else model
    limit = min(IMAGES, SEARCHES // count) if method == "flat" else IMAGES
    result = evaluate(model, test, limit=limit, batch_size=50)
    figures = [
        1000 / result.images_per_second,
        taken,
        peak_memory() / 1e9,
        percent(result.accuracy),
    ]
    return [*figures, result.searches_per_image, len(result.labels)], spent


def main(
    *methods: str, classes: tuple[int, ...] = (10, 100, 1623), updates: int | None = None
) -> None:
    """On Omniglot. Each run has its own process, and so its own peak memory."""
    table = Table("scaling", "method", "K", *MEASURES, "searches", "images", keys=2)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for method in methods or METHODS:
            for count in classes:
                cells, spent = pool.submit(measure, method, count, updates).result()
                table.add(method, count, *cells, sample="random test images", budget=spent)

    rows = sorted((row["cells"] for row in table.rows()), key=lambda cells: cells["K"])
    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplots(1, len(MEASURES))
    for method in METHODS:
        own = [row for row in rows if row["method"] == method]
        for axes, name in zip(panels, MEASURES, strict=True):
            values = [row[name]["percent"] if name == "accuracy" else row[name] for row in own]
            axes.plot([row["K"] for row in own], values, "o-", label=method, markersize=4)
    for axes, name in zip(panels, MEASURES, strict=True):
        axes.set(xscale="log", xlabel="classes", title=name)
        axes.set(yscale="log") if name == MEASURES[0] else axes.set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, PICTURES / "scaling.png")


if __name__ == "__main__":
    cyclopts.run(main)
