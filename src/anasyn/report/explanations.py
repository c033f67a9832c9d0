"""The picture of why images got their labels."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from anasyn.errors import AnasynError
from anasyn.files import PathLike
from anasyn.pipelines.explanations import Explanation
from anasyn.report.figures import legible, listed, plain_text, save_figure, shortened, show

MAX_EXPLAINED = 24
KEY = "the image is darker", "the image is brighter"
"""What the two ends of a difference's colours mean."""
# In inches.
SIDE, COLUMN, ROW, HEADING, MARGIN, KEY_ROW = 1.0, 1.2, 1.45, 0.35, 0.15, 0.3


def plot_explanations(
    explanations: Sequence[Explanation], path: PathLike, titles: Sequence[str] | None = None
) -> None:
    """Write one picture: each image, its reconstructions and their differences, its decisions."""
    check_count(len(explanations))
    pairs = max(3, *(len(explanation.reconstructions) for explanation in explanations))
    heights = [HEADING + ROW * (1 + math.ceil(len(e.decisions) / pairs)) for e in explanations]
    keys = [("difference from the drawing:", "bwr", KEY)]
    if any(explanation.decisions for explanation in explanations):
        keys.append(("frame of a decision's side:", "RdYlGn", ("unlikely", "likely")))
    width, height = COLUMN * (1 + 2 * pairs) + MARGIN, sum(heights) + MARGIN + KEY_ROW * len(keys)
    figure = Figure(figsize=(width, height))

    def cell(column: float, top: float) -> Axes:
        left, bottom = MARGIN + COLUMN * column, height - top - ROW
        return figure.add_axes((left / width, bottom / height, SIDE / width, SIDE / height))

    for number, explanation in enumerate(explanations):
        top = sum(heights[:number]) + HEADING
        heading = (f"{shortened(titles[number], 40)}: " if titles else "") + verdict(explanation)
        place = MARGIN / width, 1 - (top - 0.05) / height
        figure.text(*place, legible(heading), fontsize=10, fontweight="bold", **plain_text())
        show(cell(0, top), explanation.image, "image")
        for rank, drawn in enumerate(explanation.reconstructions):
            title = f"{listed(drawn.classes, 18)}\nenergy {drawn.energy:.1f}"
            show(cell(1.1 + 2 * rank, top), drawn.picture, title)
            difference = difference_picture(explanation.image, drawn.picture)
            show(cell(2 + 2 * rank, top), difference, "difference")
        for step, decision in enumerate(explanation.decisions):
            row, column = top + ROW * (1 + step // pairs), 1.1 + 2 * (step % pairs)
            for side, drawn in enumerate(decision.sides):
                axes, share = cell(column + 0.9 * side, row), decision.likelihoods[side]
                title = f"{listed(drawn.classes, 16)}\n{drawn.energy:.1f} ({share:.0%})"
                show(axes, drawn.picture, title)
                axes.spines[:].set(color=colormaps["RdYlGn"](share), linewidth=3)
        if explanation.decisions:
            note = "decisions,\nwith each\nside's energy\nand likelihood"
            place = MARGIN / width, 1 - (top + 2 * ROW - SIDE / 2) / height
            figure.text(*place, note, fontsize=8, va="center")
    for row, key in enumerate(reversed(keys)):
        _draw_key(figure, MARGIN + KEY_ROW * row, *key)
    save_figure(figure, Path(path))


def _draw_key(figure: Figure, bottom: float, name: str, colours: str, ends: Sequence[str]) -> None:
    """`bottom` is in inches."""
    width, height = figure.get_size_inches()
    bar = figure.add_axes((3 * COLUMN / width, bottom / height, SIDE / width, 0.12 / height))
    bar.imshow(np.linspace(0, 1, 64)[None], cmap=colours, aspect="auto")
    bar.set(xticks=[], yticks=[])
    style: dict[str, Any] = {"fontsize": 8, "va": "center", "transform": bar.transAxes}
    bar.text((MARGIN - 3 * COLUMN) / SIDE, 0.5, name, **style)
    bar.text(-0.05, 0.5, ends[0], ha="right", **style)
    bar.text(1.05, 0.5, ends[1], **style)


def check_count(images: int) -> None:
    if not 1 <= images <= MAX_EXPLAINED:
        raise AnasynError(f"One picture explains 1 to {MAX_EXPLAINED} images, not {images:,}.")


def verdict(explanation: Explanation) -> str:
    label = shortened(explanation.label, 30)
    if explanation.rejected:
        return f"none of these (closest: {label})"
    return f"{label}, {explanation.confidence:.1%} sure"


def difference_picture(image: NDArray[Any], drawing: NDArray[Any]) -> NDArray[Any]:
    """From blue, through white, to red, as `KEY` says. The ends are the image's whole contrast."""
    gap = (image - drawing).mean(axis=0) / max(float(image.max() - image.min()), 0.05)
    return np.asarray(colormaps["bwr"](0.5 + gap / 2))[..., :3].transpose(2, 0, 1)
