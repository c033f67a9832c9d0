"""Tables 2.1 and 2.2 of the thesis, on any set of digits, with timing and robust accuracy."""

import math
from statistics import fmean
from typing import Literal

import cyclopts
import numpy as np

from anasyn import EABS, Tree
from anasyn.api.splitting import find_splits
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


def main(
    data: str = "mnist",
    *,
    preset: Literal["paper"] | None = None,
    updates: int | None = None,
    images: int | None = None,
    attack: str = "l2:1.5",
    limit: int = 1000,
) -> None:
    """Accuracy is on `images` test images (by default all), and `limit` of them are attacked."""
    train, test, _ = load_data(data)
    found = find_splits(train, Tree(), seed=0, device="cpu")
    save_figure(draw_splits(found), PICTURES / f"{data}-splits.png")
    make_tree, make_flat = (Tree.paper, EABS.paper) if preset else (Tree, EABS)
    splits = {"naive": "naive", "manual": MANUAL, "greedy": found.tree}
    configs = {name: make_tree(splits=tree, updates=updates) for name, tree in splits.items()}
    title = f"trees-{data}" + "-paper" * bool(preset)
    columns = (
        "training (s)",
        "accuracy",
        "minus naive",
        "searches",
        "ms per image",
        attack,
        "flagged",
    )
    table = Table(title, "model", *columns)
    naive, nodes = None, {}
    for name, config in (configs | {"flat": make_flat(updates=updates, shortlist="all")}).items():
        model, taken = trained(train, config)
        clean = evaluate(model, test, limit=images)
        right = clean.predictions == clean.labels
        naive = right if naive is None else naive
        if clean.nodes:
            nodes[name] = list_nodes(read_tree(model.config.splits, model.classes))
        if clean.nodes and not preset:
            save_figure(draw_node_accuracies(clean.nodes), PICTURES / f"{data}-{name}.png")
        robust, _, flagged = attacked(model, test, attack, limit)
        table.add(
            *(name, taken, accuracy(clean, 2)),
            None if name == "naive" else percent(*paired_difference(right, naive), digits=2),
            *(clean.searches_per_image, 1000 / clean.images_per_second, robust, flagged),
            sample=f"{len(right):,} test images, {limit:,} attacked",
            budget=budget(model),
        )

    distances, table = found.embedding.distances(), Table(f"{title}-depths", "depth", *nodes)
    for depth in range(1, 5):
        means = (
            fmean(distances.between(n.sides) for n in some if n.depth == depth)
            for some in nodes.values()
        )
        sample = f"{len(found.embedding.latents):,} training images"
        table.add(
            depth, *(f"{m:.3f}" for m in means), sample=sample, budget="the default embedding"
        )


if __name__ == "__main__":
    cyclopts.run(main)
