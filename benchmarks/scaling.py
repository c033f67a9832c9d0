"""Accuracy, time and memory against the number of classes, K, with default settings."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import cyclopts
import numpy as np
import torch

from anasyn.configs import config_type
from anasyn.data.splits import Split
from benchmarks.common import accuracy, budget, evaluate, load_data, peak_memory, trained
from benchmarks.tables import Table, percent

UNAIDED_IMAGES = 2000


def subset(count: int) -> tuple[Split, Split]:
    """A seeded random `count` of the classes."""
    train, test, _ = load_data("omniglot")
    classes = np.random.default_rng(0).permutation(np.unique(train.labels))[:count]
    kept = (torch.from_numpy(np.flatnonzero(np.isin(s.labels, classes))) for s in (train, test))
    return train[next(kept)], test[next(kept)]


def measure(method: str, count: int, updates: int | None) -> tuple[list, str, str]:
    """A row's cells, its sample and its budget."""
    train, test = subset(count)
    model, taken = trained(train, config_type(method)(updates=updates))
    result = evaluate(model, test)
    unaided = evaluate(model.with_search(encoder=False), test, limit=UNAIDED_IMAGES)
    cells = [accuracy(result), percent(unaided.accuracy), result.searches_per_image]
    cells += [1000 / result.images_per_second, taken / 60, peak_memory() / 1e9]
    sample = f"all {len(test):,} test images, and {len(unaided.labels):,} with no encoder"
    return cells, sample, budget(model)


def main(*methods: str, classes: tuple[int, ...] = (100, 1623), updates: int | None = None) -> None:
    """On Omniglot. Each run has its own process, and so its own peak memory."""
    columns = "accuracy", "with no encoder", "searches", "ms per image", "training (minutes)"
    table = Table("scaling", "K", "method", *columns, "peak memory (GB)", keys=2)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for count in classes:
            for method in methods or ("eabs", "tree", "code", "latent"):
                cells, sample, spent = pool.submit(measure, method, count, updates).result()
                table.add(count, f"`{method}`", *cells, sample=sample, budget=spent)


if __name__ == "__main__":
    cyclopts.run(main)
