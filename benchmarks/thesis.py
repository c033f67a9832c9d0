"""Tables 2.1 and 2.2 of the thesis, on MNIST, with the objective and the search as published."""

import time

import cyclopts
import torch

from anasyn import EABS, Classifier, Tree
from anasyn.api.splitting import find_splits
from anasyn.training.methods import METHODS
from anasyn.training.run import Run
from benchmarks.common import accuracy, budget, evaluate, load_data
from benchmarks.tables import Table, percent
from benchmarks.trees import MANUAL, add_depths

PUBLISHED = {"naive": 0.9832, "manual": 0.9837, "greedy": 0.9837, "flat": 0.9916}


def main(*rows: str, updates: int = 4000, images: int = 2000) -> None:
    """The models get no rejector. It changes no label, and would take longer than the test."""
    train, test, _ = load_data("mnist")
    columns = "training (minutes)", "accuracy", "in the thesis", "searches", "ms per image"
    table, cpu = Table("thesis", "model", *columns), torch.device("cpu")
    splits = {"naive": "naive", "manual": MANUAL}
    for name in rows or PUBLISHED:
        if name == "greedy":
            found = find_splits(train, Tree.paper(updates=updates), seed=0, device=cpu)
            splits[name] = found.tree
            add_depths("thesis-depths", found, splits)
        kind, tree = (EABS, {}) if name == "flat" else (Tree, {"splits": splits[name]})
        config, started = kind.paper(updates=updates, **tree), time.perf_counter()
        saved = METHODS[kind](config, Run.of(train, config, seed=0, device=cpu).as_trial())
        minutes, model = (time.perf_counter() - started) / 60, Classifier(saved, cpu)
        clean = evaluate(model, test, limit=images)
        table.add(
            *(name, minutes, accuracy(clean, 2), percent(PUBLISHED[name], digits=2)),
            *(clean.searches_per_image, 1000 / clean.images_per_second),
            sample=f"{len(clean.labels):,} random test images",
            budget=budget(model),
        )


if __name__ == "__main__":
    cyclopts.run(main)
