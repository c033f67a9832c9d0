"""The thesis's three trees beside a flat model, on any set of digits, at our own settings."""

import math
from statistics import fmean
from typing import Any

import cyclopts
import numpy as np

from anasyn import EABS, Tree
from anasyn.api.splitting import Splitting, find_splits
from anasyn.grouping.trees import list_nodes, read_tree
from anasyn.report.figures import save_figure
from anasyn.report.trees import draw_node_accuracies, draw_splits
from benchmarks.common import (
    PICTURES,
    accuracy,
    attacked,
    budget,
    evaluate,
    load_data,
    trained,
)
from benchmarks.tables import Table, percent

MANUAL = [[[1, 7], [[4, 9], 2]], [[0, 6], [[3, 5], 8]]]
"""Straight strokes against loops and curves. The thesis's own manual tree is not in its text."""


def paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, tuple[float, float]]:
    """By how much more often `first` is true than `second`, on the same images; its 95% interval.

    Half an image is added to each of the four outcomes (Agresti and Min 2005).
    """
    count = len(first) + 2
    wins, losses = ((only.sum() + 0.5) / count for only in (first & ~second, second & ~first))
    spread = 1.96 * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return float(first.mean() - second.mean()), (wins - losses - spread, wins - losses + spread)


def add_depths(title: str, found: Splitting, splits: dict[str, Any]) -> None:
    """Table 2.1: for each tree, the mean distance between the two sides of a node, by depth."""
    splits = splits | {"naive": tuple(found.classes.tolist())}  # a long list is halved in order
    trees = [list_nodes(read_tree(Tree(splits=s).splits, found.classes)) for s in splits.values()]
    distances, table = found.embedding.distances(), Table(title, "depth", *splits)
    for depth in range(1, 5):
        means = (
            fmean(distances.between(node.sides) for node in nodes if node.depth == depth)
            for nodes in trees
        )
        sample = f"{len(found.embedding.latents):,} training images"
        table.add(depth, *(f"{m:.3f}" for m in means), sample=sample, budget="the embedding's own")


def main(
    data: str = "mnist",
    *,
    updates: int | None = None,
    images: int | None = None,
    attack: str = "l2:1.5",
    limit: int = 1000,
) -> None:
    """Accuracy is on `images` test images (by default all), and `limit` of them are attacked."""
    train, test, _ = load_data(data)
    found = find_splits(train, Tree(), seed=0, device="cpu")
    save_figure(draw_splits(found), PICTURES / f"{data}-splits.png")
    splits = {"naive": "naive", "manual": MANUAL, "greedy": found.tree}
    configs = {name: Tree(splits=tree, updates=updates) for name, tree in splits.items()}
    columns = (
        "training (s)",
        "accuracy",
        "minus naive",
        "searches",
        "ms per image",
        attack,
        "flagged",
    )
    table = Table(f"trees-{data}", "model", *columns)
    naive = None
    for name, config in (configs | {"flat": EABS(updates=updates, shortlist="all")}).items():
        model, taken = trained(train, config)
        clean = evaluate(model, test, limit=images)
        right = clean.predictions == clean.labels
        naive = right if naive is None else naive
        if clean.nodes:
            save_figure(draw_node_accuracies(clean.nodes), PICTURES / f"{data}-{name}.png")
        robust, _, flagged = attacked(model, test, attack, limit)
        table.add(
            *(name, taken, accuracy(clean, 2)),
            None if name == "naive" else percent(*paired_difference(right, naive), digits=2),
            *(clean.searches_per_image, 1000 / clean.images_per_second, robust, flagged),
            sample=f"{len(right):,} test images, {limit:,} attacked",
            budget=budget(model),
        )

    add_depths(f"trees-{data}-depths", found, splits)


if __name__ == "__main__":
    cyclopts.run(main)
