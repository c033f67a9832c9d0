"""A comparison as one HTML page, with its pictures inside it."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from anasyn.api.comparison import Trial
from anasyn.report.advice import advise
from anasyn.report.explanations import difference_picture
from anasyn.report.figures import encoded, listed
from anasyn.report.plots import draw_curves
from anasyn.report.text import Record, comparison_rows
from anasyn.report.trees import draw_node_accuracies
from anasyn.robustness.results import Evaluation

MISTAKES = 6
MAX_MATRIX = 50
"""Classes. With more, the page lists the commonest confusions instead."""
CONFUSIONS = 20
SAMPLED_GROUPS = 50


def comparison_page(title: str, trials: Mapping[str, Trial], summaries: Sequence[Record]) -> bytes:
    """`trials` holds each method's first seed."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"picture": _picture, "listed": listed}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    by_threat = zip(*(trial.attacked.attacks for trial in trials.values()), strict=True)
    page = template.render(
        title=title,
        first=next(iter(trials.values())).model,
        summary=summaries[0],
        rows=comparison_rows(summaries),
        flagged=any(attack["flagged"] for summary in summaries for attack in summary["attacks"]),
        advice=advise(summaries),
        curves=[_figure(draw_curves(dict(zip(trials, some, strict=True)))) for some in by_threat],
        methods={name: _section(trial) for name, trial in trials.items()},
        difference=difference_picture,
    )
    return page.encode("utf-8", "backslashreplace")


def _section(trial: Trial) -> dict[str, Any]:
    clean, samples = trial.clean, trial.model.samples()
    assert clean.confidences is not None
    wrong = np.flatnonzero(clean.predictions != clean.labels)
    worst = wrong[np.argsort(-clean.confidences[wrong], kind="stable")[:MISTAKES]]
    explanations = trial.model.explain(clean.images[worst])
    return {
        "wrong": len(wrong),
        "mistakes": list(zip(clean.labels[worst].tolist(), explanations, strict=True)),
        "samples": samples[:SAMPLED_GROUPS],
        "unsampled": max(0, len(samples) - SAMPLED_GROUPS),
        "tree": _figure(draw_node_accuracies(clean.nodes)) if clean.nodes else None,
    } | _confusions(clean, trial.model.classes.tolist())


def _confusions(clean: Evaluation, classes: list[Any]) -> dict[str, Any]:
    counts = Counter(zip(clean.labels.tolist(), clean.predictions.tolist(), strict=True))
    small = len(classes) <= MAX_MATRIX
    return {
        "matrix": {
            label: [counts[label, other] for other in classes] for label in classes if small
        },
        "confusions": [(*p, n) for p, n in counts.most_common() if p[0] != p[1]][:CONFUSIONS],
    }


def _picture(image: NDArray[Any]) -> str:
    buffer, pixels = io.BytesIO(), (255 * image.clip(0, 1)).round().astype(np.uint8)
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(
        buffer, "PNG"
    )
    return _address(buffer.getvalue())


def _figure(figure: Figure) -> str:
    return _address(encoded(figure))


def _address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
