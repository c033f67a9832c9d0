"""The pages and tables that `evaluate`, `compare` and `check` write in their folders."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.api.checking import Check
from anasyn.classifiers.classifier import Classifier
from anasyn.errors import AnasynError
from anasyn.files import OutputFolder, PathLike
from anasyn.report.comparisons import Comparison, plain_rows, shown_rows
from anasyn.report.figures import encoded
from anasyn.report.html import affordable, render
from anasyn.report.plots import draw_curves, draw_examples, draw_novelty
from anasyn.report.sections import PICTURES_PER_MISTAKE, Section
from anasyn.report.text import to_csv
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat

PAGE = "report.html"
EVALUATION_NAMES = PAGE, "images.csv"
CHECK_NAMES = PAGE, "check.json", "suspects.csv"
MISTAKES, COMPARED_MISTAKES, SAMPLED_GROUPS, SAMPLES = 60, 6, 50, 8
SUSPECTS, SETS_OF_COPIES, COPIES = 200, 60, 6
"""The most that a page shows."""


def write_report(
    model: Classifier,
    evaluation: Evaluation,
    folder: PathLike,
    *,
    files: Sequence[PathLike] | NDArray[Any] | None = None,
    title: str | None = None,
) -> None:
    """Write `report.html` for one of our models, and `images.csv` with a row for each image.

    Args:
        files: The name of each image that `evaluate` was given, such as `test.files`.
        title: Of the page.
    """
    if not isinstance(model, Classifier) or evaluation.novelty is None:
        raise AnasynError("A report needs an anasyn model. For another, use plot_evaluation.")
    names = None if files is None else np.array([str(file) for file in files], dtype=object)
    output, unknown = OutputFolder(folder, *EVALUATION_NAMES), evaluation.unknown
    page = render(
        "evaluation.html",
        title=title or model.config.name,
        model=model,
        summary=evaluation.summary(),
        section=Section(model, evaluation, names),
        mistakes=min(MISTAKES, affordable(model.shape, PICTURES_PER_MISTAKE)),
        curves=[draw_curves({"model": attack}) for attack in evaluation.attacks],
        examples=[draw_examples(evaluation, attack) for attack in evaluation.attacks],
        novelty=unknown and draw_novelty(evaluation.novelty, unknown),
    )
    output.write("images.csv", to_csv(list(_image_rows(evaluation, names))))
    output.write(PAGE, page)


def _image_rows(evaluation: Evaluation, files: NDArray[Any] | None) -> Iterator[dict[str, Any]]:
    """Those of classes that the model lacks come last, and are neither right nor wrong."""
    known = {
        "index": evaluation.indices,
        "label": evaluation.labels,
        "prediction": evaluation.predictions,
        "correct": evaluation.labels == evaluation.predictions,
        "confidence": evaluation.confidences,
        "rejected": evaluation.rejected,
        "novelty": evaluation.novelty,
    }
    for attack in evaluation.attacks:
        known[f"{attack.threat} robust"] = attack.robust
        known[f"{attack.threat} smallest change found"] = attack.distances
        if attack.certificates is not None:
            known[f"{attack.threat} proved radius"] = attack.certificates
    tables: list[dict[str, Any]] = [known]
    if unknown := evaluation.unknown:
        strange = {"index": unknown.indices, "label": unknown.labels, "novelty": unknown.novelty}
        tables.append(
            strange | {"prediction": unknown.predictions, "rejected": unknown.novelty > 0}
        )
    for table in tables:
        for cells in zip(*(column.tolist() for column in table.values()), strict=True):
            row = dict.fromkeys(known) | dict(zip(table, cells, strict=True))
            yield {"file": None if files is None else files[row["index"]]} | row


def comparison_names(threats: Sequence[Threat]) -> list[str]:
    curves = [f"{threat.file_stem}-curve.png" for threat in threats]
    return ["comparison.json", "comparison.csv", *curves, PAGE]


def write_comparison(
    comparison: Comparison, folder: OutputFolder, files: NDArray[Any] | None, title: str
) -> None:
    """The curves and the sections are those of each row's first seed."""
    firsts = {name: trials[0] for name, trials in comparison.trials.items()}
    by_threat = list(zip(*(trial.attacked.attacks for trial in firsts.values()), strict=True))
    curves = [draw_curves(dict(zip(firsts, attacks, strict=True))) for attacks in by_threat]
    sections = {
        name: Section(trial.model, trial.clean, files)
        for name, trial in firsts.items()
        if isinstance(trial.model, Classifier)
    }
    model, share = next(iter(sections.values())).model, 0.5 / len(sections)
    page = render(
        "comparison.html",
        title=title,
        model=model,
        comparison=comparison,
        rows=shown_rows(comparison.summaries),
        curves=curves,
        sections=sections,
        mistakes=min(COMPARED_MISTAKES, affordable(model.shape, PICTURES_PER_MISTAKE, share)),
        groups=min(SAMPLED_GROUPS, affordable(model.shape, SAMPLES, share)),
        samples=SAMPLES,
    )
    summaries = comparison.summaries
    tables = json.dumps(summaries, indent=2).encode(), to_csv(plain_rows(summaries))
    names = comparison_names([attacks[0].threat for attacks in by_threat])
    for name, content in zip(names, [*tables, *map(encoded, curves), page], strict=True):
        folder.write(name, content)


def write_check(check: Check, folder: OutputFolder, title: str, notes: Sequence[str]) -> None:
    """`notes` say what was read."""
    shape, summary = check.data.shape, check.summary()
    page = render(
        "check.html",
        title=title,
        notes=notes,
        check=check,
        suspects=min(SUSPECTS, affordable(shape, 5, 0.75)),
        sets=min(SETS_OF_COPIES, affordable(shape, COPIES, 0.25)),
        copies=COPIES,
    )
    columns = "file", "split", "index", "label", "suggested", "confidence", "margin"
    tables = json.dumps(summary, indent=2).encode(), to_csv(summary["suspects"], columns)
    for name, content in zip(CHECK_NAMES, [page, *tables], strict=True):
        folder.write(name, content)
