"""Pictures of a class tree (thesis figures 2.3 to 2.5)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from anasyn.api.splitting import Splitting
from anasyn.report.figures import legible, listed, plain_text, shortened
from anasyn.robustness.accuracy import NodeAccuracy

MAX_DRAWN_DEPTH = 4
ERRORS = LogNorm(0.001, 0.3, clip=True)
"""One scale for all trees, so that their pictures can be compared."""
NAMED_CLASSES = 20
POINTS = 3000


class Box(NamedTuple):
    depth: int
    left: list[Any]
    right: list[Any]
    note: str
    colour: Any = "whitesmoke"


def boxes_of(splitting: Splitting) -> list[Box]:
    classes = splitting.classes
    return [
        Box(depth, classes[list(left)].tolist(), classes[list(right)].tolist(), f"d = {d:.3f}")
        for (depth, (left, right)), d in zip(splitting.nodes, splitting.distances, strict=True)
    ]


def draw_splits(splitting: Splitting) -> Figure:
    figure = Figure(figsize=(14, 5), layout="constrained")
    tree, latents = figure.subplots(1, 2, width_ratios=(1.9, 1))
    _draw_tree(tree, boxes_of(splitting), "The splits, with the distance between their sides")
    _draw_latents(latents, splitting)
    return figure


def draw_node_accuracies(nodes: Sequence[NodeAccuracy]) -> Figure:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes, scale = figure.subplots(), ScalarMappable(ERRORS, colormaps["RdYlGn_r"])
    boxes = [
        Box(node.depth, node.left, node.right, "no images")
        if node.accuracy is None
        else Box(
            node.depth,
            node.left,
            node.right,
            f"{node.accuracy:.2%} of {node.images:,}",
            scale.to_rgba(np.array(max(1 - node.accuracy, 1e-6)), alpha=0.6),
        )
        for node in nodes
    ]
    _draw_tree(axes, boxes, "Each node's accuracy, on the images that its parent got right")
    bar, ticks = figure.colorbar(scale, ax=axes, alpha=0.6), [0.001, 0.01, 0.03, 0.1, 0.3]
    bar.set_ticks(ticks, labels=[f"{1 - error:.1%}" for error in ticks])
    bar.ax.invert_yaxis()
    bar.minorticks_off()
    return figure


def _draw_tree(axes: Axes, boxes: Sequence[Box], title: str) -> None:
    """Each node halves its parent's width."""
    places = {frozenset(boxes[0].left + boxes[0].right): 0.5}
    deepest = min(boxes[-1].depth, MAX_DRAWN_DEPTH)
    for depth, left, right, note, colour in (box for box in boxes if box.depth <= deepest):
        x = places[frozenset(left + right)]
        for side, sign in ((left, -1), (right, 1)):
            places[frozenset(side)] = below = x + sign / 2 ** (depth + 1)
            if len(side) > 1 and depth < deepest:
                axes.plot([x, below], [depth, depth + 1], color="grey", linewidth=1)
        width = (60, 44, 28, 14)[depth - 1]
        sides = listed(left, width), listed(right, width)
        text = legible(
            (" / " if sum(map(len, sides)) < width - 2 else " /\n").join(sides) + f"\n{note}"
        )
        for fill in ("white", colour):  # white hides the lines behind a see-through colour
            frame = {"boxstyle": "round", "facecolor": fill, "edgecolor": "grey"}
            axes.text(
                x, depth, text, ha="center", va="center", fontsize=8, bbox=frame, **plain_text()
            )
    hidden = f" (top {deepest} of {boxes[-1].depth} levels)" * (deepest < boxes[-1].depth)
    axes.set(xlim=(0, 1), ylim=(deepest + 0.5, 0.5), title=title + hidden)
    axes.set_axis_off()


def _draw_latents(axes: Axes, splitting: Splitting) -> None:
    """In the plane along which the classes' means differ most."""
    latents, class_ids = (part.numpy() for part in splitting.embedding)
    means = np.stack([latents[class_ids == n].mean(0) for n in range(len(splitting.classes))])
    plane = np.linalg.svd(means - means.mean(0)).Vh[:2].T
    shown = np.random.default_rng(0).permutation(len(class_ids))[:POINTS]
    few = len(means) <= NAMED_CLASSES
    colours = class_ids if few else np.isin(class_ids, splitting.nodes[0].sides[1]).astype(int)
    palette = colormaps["tab20" if few and len(means) > 10 else "tab10"]
    size = 200 / math.sqrt(len(shown))
    xs, ys = (latents[shown] @ plane).T
    axes.scatter(xs, ys, s=size, c=palette(colours[shown]), alpha=0.6)
    if few:
        marks = [
            axes.scatter(x, y, color=palette(n), edgecolors="black")
            for n, (x, y) in enumerate(means @ plane)
        ]
        names = [legible(shortened(name, 16)) for name in splitting.classes]
        # A legend drops a label that starts with an underscore, so the names are set afterwards.
        legend = axes.legend(marks, ["-"] * len(names), loc="center left", bbox_to_anchor=(1, 0.5))
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, fontsize=8, **plain_text())
    axes.set(xticks=[], yticks=[], title="Latents, by " + ("class" if few else "side of the root"))
