"""Pictures of an evaluation. They are drawn on bare figures, and leave pyplot's state alone."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from anasyn.data.images import to_unit
from anasyn.files import PathLike, make_folder, write_atomically
from anasyn.robustness.audit import file_stem
from anasyn.robustness.results import Evaluation, Robustness

EXAMPLES = 10


def plot_evaluation(evaluation: Evaluation, folder: PathLike) -> None:
    """Write, for each threat, its accuracy-against-radius curve and some of its examples."""
    make_folder(Path(folder))
    plot_curves({"model": evaluation}, Path(folder))
    for attack in evaluation.attacks:
        path = Path(folder) / f"{file_stem(attack)}-examples.png"
        save_figure(_examples(evaluation, attack), path)


def plot_curves(evaluations: Mapping[str, Evaluation], folder: Path) -> None:
    """One picture per threat, with a colour for each of several models that all faced it."""
    for attacks in zip(*(evaluation.attacks for evaluation in evaluations.values()), strict=True):
        figure = _curves(dict(zip(evaluations, attacks, strict=True)))
        save_figure(figure, folder / f"{file_stem(attacks[0])}-curve.png")


def save_figure(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_atomically(path, buffer.getvalue())


def _curves(attacks: Mapping[str, Robustness]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, first = figure.subplots(), next(iter(attacks.values()))
    epsilon = first.threat.epsilon
    distances = np.concatenate([attack.distances for attack in attacks.values()])
    end = max(2 * epsilon, np.quantile(np.nan_to_num(distances, posinf=0), 0.95)) or 1
    radii = np.linspace(0, end, 400)
    for number, (name, attack) in enumerate(attacks.items()):
        colour, prefix = f"C{number}", f"{name}, " if len(attacks) > 1 else ""
        for sizes, style, label in (
            (attack.distances, "-", "under attack"),
            (attack.certificates, "--", "proved"),
            (attack.estimates, ":", "radius estimate (not a certificate)"),
        ):
            if sizes is not None:
                accuracy = 100 * (sizes > radii[:, None]).mean(axis=1)
                axes.plot(radii, accuracy, style, color=colour, label=prefix + label)
        share, (low, high) = attack.robust_accuracy, attack.interval
        bars = [[100 * max(0, share - low)], [100 * max(0, high - share)]]
        axes.errorbar(epsilon, 100 * share, bars, fmt="o", color=colour, markersize=4, capsize=3)
    axes.set(xlim=(0, end), ylim=(0, 101), xlabel=f"{first.threat.norm} radius")
    axes.set_ylabel(f"accuracy on {len(first.distances):,} images (%), with 95% interval")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return figure


def _examples(evaluation: Evaluation, attack: Robustness) -> Figure:
    """The sample's first examples, those within the radius before the rest."""
    found = np.flatnonzero((attack.distances > 0) & np.isfinite(attack.distances))
    rows = found[np.argsort(attack.robust[found], kind="stable")][:EXAMPLES]
    figure = Figure(figsize=(1.1 * EXAMPLES, 4.2), layout="constrained")
    figure.suptitle(f"Closest {attack.threat.norm} examples found" + " (none)" * (len(rows) == 0))
    grid = figure.subplots(3, EXAMPLES)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, (top, middle, bottom) in zip(rows, grid.T, strict=False):
        image, example = (
            to_unit(torch.from_numpy(evaluation.images[row])).numpy(),
            attack.examples[row],
        )
        change = example - image
        _show(top, image, f"image: {evaluation.labels[row]}")
        _show(middle, example, f"answer: {attack.answers[row]}")
        _show(
            bottom, 0.5 + change / (2 * np.abs(change).max()), f"size {attack.distances[row]:.3g}"
        )
    return figure


def _show(axes: Axes, image: NDArray[Any], title: str) -> None:
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_title(title if len(title) <= 20 else title[:19] + "…", fontsize=8, parse_math=False)
