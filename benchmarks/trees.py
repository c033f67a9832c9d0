"""Tables 2.1 and 2.2 of the thesis, on any set of digits, with timing and robust accuracy."""

from pathlib import Path
from statistics import fmean
from typing import Literal

import cyclopts

from anasyn import EABS, Tree
from anasyn.api.splitting import find_splits
from anasyn.grouping.trees import list_nodes, read_tree
from anasyn.report.figures import save_figure
from anasyn.report.trees import draw_node_accuracies, draw_splits
from anasyn.robustness.accuracy import paired_difference
from benchmarks.common import (
    PICTURES,
    evaluate,
    load_data,
    percent,
    print_machine,
    print_row,
    robust,
    trained,
)

MANUAL = [[[1, 7], [[4, 9], 2]], [[0, 6], [[3, 5], 8]]]
"""Straight strokes against loops and curves. The thesis's own manual tree is not in its text."""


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
    print_machine()
    train, test, _ = load_data(data)
    stem = PICTURES / Path(data).stem
    found = find_splits(train, Tree(), seed=0, device="cpu")
    save_figure(draw_splits(found), Path(f"{stem}-splits.png"))
    make_tree, make_flat = (Tree.paper, EABS.paper) if preset else (Tree, EABS)
    splits = {"naive": "naive", "manual": MANUAL, "greedy": found.tree}
    configs = {name: make_tree(splits=tree, updates=updates) for name, tree in splits.items()}
    print(f"greedy: {found.tree}")

    columns = "training (s)", "accuracy (%)", "minus naive", "searches", "ms per image", attack
    print_row("model", *columns, header=True)
    naive, nodes = None, {}
    for name, config in (configs | {"flat": make_flat(updates=updates, shortlist="all")}).items():
        model, taken = trained(train, config)
        clean = evaluate(model, test, limit=images)
        right = clean.predictions == clean.labels
        naive = right if naive is None else naive
        if clean.nodes:
            nodes[name] = list_nodes(read_tree(model.config.splits, model.classes))
        if clean.nodes and not preset:
            save_figure(draw_node_accuracies(clean.nodes), Path(f"{stem}-{name}.png"))
        difference, (low, high) = paired_difference(right, naive)
        print_row(
            name,
            f"{taken:.0f}",
            percent(clean.accuracy, clean.interval, 2),
            f"{100 * difference:+.2f} ({100 * low:+.2f} to {100 * high:+.2f})" * (name != "naive"),
            f"{clean.searches_per_image:.1f}",
            f"{1000 / clean.images_per_second:.3g}",
            robust(model, test, attack, limit) if limit else "",
        )

    distances = found.embedding.distances()
    print()
    print_row("depth", *nodes, header=True)
    for depth in range(1, 5):
        means = (
            fmean(distances.between(n.sides) for n in some if n.depth == depth)
            for some in nodes.values()
        )
        print_row(depth, *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    cyclopts.run(main)
