"""Pictures of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from anasyn.classifiers.files import Milestone
from anasyn.data.images import to_unit
from anasyn.files import OutputFolder, PathLike
from anasyn.report.figures import encoded, legible, plain_text, shortened, show
from anasyn.report.trees import draw_node_accuracies
from anasyn.robustness.results import Evaluation, Robustness
from anasyn.robustness.strangers import Strangers
from anasyn.robustness.threats import Threat

EXAMPLES = 10


def plot_evaluation(evaluation: Evaluation, folder: PathLike) -> None:
    """Write each threat's curve and examples, a tree's accuracies, and unknown images' novelty."""
    figures = [draw_node_accuracies(evaluation.nodes)] if evaluation.nodes else []
    if evaluation.unknown and evaluation.novelty is not None:
        figures.append(draw_novelty(evaluation.novelty, evaluation.unknown))
    for attack in evaluation.attacks:
        figures += [draw_curves({"model": attack}), draw_examples(evaluation, attack)]
    threats = [attack.threat for attack in evaluation.attacks]
    names = plot_names(threats, tree=bool(evaluation.nodes), unknown=bool(evaluation.unknown))
    output = OutputFolder(folder, *names)
    for name, figure in zip(names, figures, strict=True):
        output.write(name, encoded(figure))


def plot_names(threats: Sequence[Threat], *, tree: bool, unknown: bool) -> list[str]:
    pictures = [f"{t.file_stem}-{kind}.png" for t in threats for kind in ("curve", "examples")]
    return ["tree.png"] * tree + ["novelty.png"] * unknown + pictures


def draw_curves(attacks: Mapping[str, Robustness]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, first = figure.subplots(), next(iter(attacks.values()))
    epsilon = first.threat.epsilon
    distances = np.concatenate([attack.distances for attack in attacks.values()])
    end = max(2 * epsilon, np.quantile(np.nan_to_num(distances, posinf=0), 0.95)) or 1
    radii, lines = np.linspace(0, end, 400), {}
    for number, (name, attack) in enumerate(attacks.items()):
        colour, prefix = f"C{number}", f"{shortened(name, 24)}, " if len(attacks) > 1 else ""
        for sizes, style, label in (
            (attack.distances, "-", "under attack"),
            (attack.certificates, "--", "proved"),
            (attack.estimates, ":", "radius estimate (not a certificate)"),
        ):
            if sizes is not None and not (style == ":" and len(attacks) > 1):
                accuracy = 100 * (sizes > radii[:, None]).mean(axis=1)
                lines[prefix + label] = axes.plot(radii, accuracy, style, color=colour)[0]
        share, (low, high) = attack.robust_accuracy, attack.interval
        bars = [[100 * max(0, share - low)], [100 * max(0, high - share)]]
        axes.errorbar(epsilon, 100 * share, bars, fmt="o", color=colour, markersize=4, capsize=3)
    axes.set(xlim=(0, end), ylim=(0, 101), xlabel=f"{first.threat.norm} radius")
    axes.set_ylabel(f"accuracy on {len(first.distances):,} images (%), with 95% interval")
    axes.grid(alpha=0.3)
    for text in axes.legend(lines.values(), map(legible, lines), fontsize=8).get_texts():
        text.set(**plain_text())
    return figure


def draw_training(history: Sequence[Milestone]) -> Figure:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    losses, accuracies = figure.subplots(1, 2, sharex=True)
    measured = [(p.update, 100 * p.accuracy) for p in history if p.accuracy is not None]
    losses.plot([point.update for point in history], [point.loss for point in history], ".-", ms=3)
    accuracies.plot(*zip(*measured, strict=True), ".-", color="C2")
    for axes, name in ((losses, "loss"), (accuracies, "validation accuracy (%)")):
        axes.set(xlabel="updates", ylabel=name, xlim=(0, None))
        axes.grid(alpha=0.3)
    accuracies.set_ylim(top=min(accuracies.get_ylim()[1], 100.3))
    return figure


def draw_novelty(known: NDArray[Any], unknown: Strangers) -> Figure:
    """The most extreme scores are drawn in the end bars."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, ends = figure.subplots(), np.quantile(np.append(known, unknown.novelty), [0.005, 0.98])
    edges = np.linspace(min(ends[0], -1), max(ends[1], 1), 50)
    for kind, scores in {"known": known, "unknown": unknown.novelty}.items():
        label = f"{len(scores):,} of {kind} classes: {(scores > 0).mean():.1%} rejected"
        shares = np.full(len(scores), 100 / len(scores))
        axes.hist(
            scores.clip(*edges[[0, -1]]), edges.tolist(), weights=shares, alpha=0.6, label=label
        )
    axes.axvline(0, color="black", linestyle="--", linewidth=1, label="rejected from here")
    axes.set(xlabel="novelty", ylabel="images (%)", title=f"AUROC {unknown.auroc:.3f}")
    axes.legend(fontsize=8)
    return figure


def draw_examples(evaluation: Evaluation, attack: Robustness) -> Figure:
    """The sample's first examples, those within the radius before the rest."""
    found = np.flatnonzero((attack.distances > 0) & np.isfinite(attack.distances))
    rows = found[np.argsort(attack.robust[found], kind="stable")][:EXAMPLES]
    figure = Figure(figsize=(1.1 * EXAMPLES, 4.5), layout="constrained")
    figure.suptitle(f"Closest {attack.threat.norm} examples found" + " (none)" * (len(rows) == 0))
    grid = figure.subplots(3, EXAMPLES)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, (top, middle, bottom) in zip(rows, grid.T, strict=False):
        image = to_unit(torch.from_numpy(evaluation.images[row])).numpy()
        example = attack.examples[row]
        change = example - image
        show(top, image, f"image\n{shortened(evaluation.labels[row], 13)}")
        show(middle, example, f"answer\n{shortened(attack.answers[row], 13)}")
        show(bottom, 0.5 + change / (2 * np.abs(change).max()), f"size {attack.distances[row]:.3g}")
    return figure
