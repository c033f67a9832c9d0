"""Trees beside a flat model, on any set of digits, at our own settings."""

import math
from statistics import fmean
from typing import Any

import cyclopts
import numpy as np

from anasyn import EABS, Evaluation, Tree
from anasyn.api.splitting import Splitting, find_splits
from anasyn.configs import Config
from anasyn.grouping.trees import list_nodes, read_tree
from anasyn.report.figures import save_figure
from anasyn.report.trees import draw_node_accuracies, draw_splits
from benchmarks.common import PICTURES, accuracy, budget, evaluate, load_data, trained
from benchmarks.tables import Table, percent

app = cyclopts.App()

COLUMNS = "training (minutes)", "accuracy", "minus flat", "searches", "ms per image"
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


def add_models(
    table: Table, configs: dict[str, Config], data: str, *key: str
) -> dict[str, Evaluation]:
    """Each model is set against the first, on the same images."""
    train, test, _ = load_data(data)
    results: dict[str, Evaluation] = {}
    for name, config in configs.items():
        model, taken = trained(train, config)
        results[name] = clean = evaluate(model, test)
        first, *others = (some.predictions == some.labels for some in results.values())
        gain = percent(*paired_difference(others[-1], first), digits=2) if others else None
        table.add(
            *(*key, name, taken / 60, accuracy(clean, 2), gain),
            *(clean.searches_per_image, 1000 / clean.images_per_second),
            sample=f"{len(test):,} test images",
            budget=budget(model),
        )
    return results


@app.command
def defaults(*data: str) -> None:
    """The flat model and the greedy tree, each as `train` would make it."""
    table = Table("trees", "data", "model", *COLUMNS, keys=2)
    for name in data:
        add_models(table, {"flat": EABS(), "greedy": Tree()}, name, name)


@app.command
def splits(data: str = "mnist", updates: int = 1000) -> None:
    """The thesis's three trees beside a flat model, in equal short runs."""
    found = find_splits(load_data(data).train, Tree(), seed=0, device="cpu")
    save_figure(draw_splits(found), PICTURES / f"{data}-splits.png")
    trees = {"naive": "naive", "manual": MANUAL, "greedy": found.tree}
    configs: dict[str, Config] = {"flat": EABS(updates=updates, shortlist="all")}
    configs |= {name: Tree(splits=tree, updates=updates) for name, tree in trees.items()}
    results = add_models(Table(f"trees-{data}", "model", *COLUMNS), configs, data)
    for name in trees:
        save_figure(draw_node_accuracies(results[name].nodes), PICTURES / f"{data}-{name}.png")
    add_depths(f"trees-{data}-depths", found, trees)


if __name__ == "__main__":
    app()
