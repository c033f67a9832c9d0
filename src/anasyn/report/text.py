"""Results as tables for a terminal, and as CSV. Users' names stay plain text in both."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.tree import Tree

from anasyn.data.sources import first_few
from anasyn.progress import printable

Record = Mapping[str, Any]

MAX_NAMES = 12


def print_predictions(records: Sequence[Record]) -> None:
    """Aligned by hand: rich would take a minute over 100,000 rows."""
    forms = {"file": "{}", "label": "{}", "confidence": "{:.1%}", "rejected": "{}", "radius": "{}"}
    forms["novelty"] = "{:.2f}"
    names = [name for name in forms if name in records[0]]
    lines = [names, *([printable(forms[n].format(record[n])) for n in names] for record in records)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print(line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:]), sep="  ")


def print_tree(nodes: Sequence[tuple[Sequence[Any], Sequence[Any], str]]) -> None:
    """Each of (left classes, right classes, note) under its parent. Parents come first."""
    parents: dict[frozenset[Any], Tree] = {}
    for left, right, note in nodes:
        text = printable(f"{first_few(left, MAX_NAMES)} / {first_few(right, MAX_NAMES)}  ({note})")
        parent = parents.get(frozenset([*left, *right]))
        branch = parent.add(text) if parent else Tree(text)
        parents[frozenset(left)] = parents[frozenset(right)] = branch
    _print(next(iter(parents.values())))


def _print(renderable: RenderableType) -> None:
    """With names as plain text, and lines never wrapped."""
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(renderable)


def to_csv(records: Sequence[Record]) -> bytes:
    """A spreadsheet runs a cell that starts like a formula, so those get a leading apostrophe."""

    def cell(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    rows = [[cell(value) for value in record.values()] for record in records]
    csv.writer(text).writerows([list(records[0]), *rows])
    return text.getvalue().encode("utf-8", "backslashreplace")


def print_evaluation(summary: Record) -> None:
    print(f"accuracy: {format_share(summary['accuracy'], summary)}")
    if summary["seen_left_out"]:
        print(f"left out, as the model was trained on them: {summary['seen_left_out']:,}")
    if summary["seen_scored"]:
        print(f"overlap with the training images, scored too: {summary['seen_scored']:,}")
    print(
        f"speed: {summary['images_per_second']:,.0f} images/s, "
        f"{summary['searches_per_image']:,.1f} searches per image"
    )
    print(
        f"rejected as none of the classes: {summary['rejected']:.2%}; "
        f"calibration error: {summary['calibration_error']:.2%}"
    )
    if summary["unknown"]:
        _print_unknown(summary["unknown"])
    if "nodes" in summary:
        print("\nEach node's accuracy, on the images that its parent got right:")
        print_tree([(node["left"], node["right"], _node(node)) for node in summary["nodes"]])
    for attack in summary["attacks"]:
        robust = format_share(attack["robust_accuracy"], attack)
        print(f"\n{_threat(attack)} robust accuracy: {robust}")
        if attack["proved_accuracy"] is not None:
            print(f"  proved accuracy: {attack['proved_accuracy']:.2%}")
        median = attack["median_distance"]
        print(
            f"  median smallest perturbation: {'none found' if median is None else f'{median:.3g}'}"
        )
        if causes := attack["broken_by"]:
            print("  lost: " + ", ".join(f"{name} {count}" for name, count in causes.items()))
        if estimate := attack.get("radius_estimate"):
            print(
                f"  radius estimate (not a certificate): median {estimate['median']:.3g}; "
                f"an attack landed inside it for {estimate['attacks_inside']} of {attack['images']}"
            )
        for check in attack["checks"]:
            verdict = "WARNING" if check["flagged"] else "ok"
            print(f"  {verdict}: {check['count']} of {check['images']} {check['description']}")
        if any(check["flagged"] for check in attack["checks"]):
            print("  The true robust accuracy may be lower. Try --preset thorough.")


def _print_unknown(unknown: Record) -> None:
    names = printable(first_few(unknown["classes"], MAX_NAMES))
    print(f"\nclasses that the model lacks, left out of the accuracy: {names}")
    print(f"  rejected: {format_share(unknown['caught'], unknown)}")
    print(f"  AUROC of the novelty, against the known classes: {unknown['auroc']:.3f}")
    for attack in unknown["attacks"]:
        print(f"  accepted under {_threat(attack)}: {format_share(attack['accepted'], attack)}")
        if attack["proved_rejected"] is not None:
            print(f"    proved to stay rejected: {attack['proved_rejected']:.2%}")


def comparison_rows(summaries: Sequence[Record]) -> list[dict[str, str]]:
    def mean(record: Record, name: str) -> str:
        deviation = "" if record["deviation"] is None else f" ± {100 * record['deviation']:.1f}"
        return f"{record[name]:.1%}{deviation}{' (!)' if record.get('flagged') else ''}"

    def row(summary: Record) -> dict[str, str]:
        cells = {"method": summary["method"], "accuracy": mean(summary, "accuracy")}
        for attack in summary["attacks"]:
            proved = attack["proved_accuracy"]
            cells[f"robust {_threat(attack)}"] = mean(attack, "robust_accuracy")
            cells[f"proved {_threat(attack)}"] = "-" if proved is None else f"{proved:.1%}"
        return cells | {
            "searches": f"{summary['searches_per_image']:.1f}",
            "ms/image": f"{1000 / summary['images_per_second']:.3f}",
            "training": f"{summary['training_seconds']:,.0f} s",
        }

    return [row(summary) for summary in summaries]


def print_comparison(summaries: Sequence[Record]) -> None:
    rows, first = comparison_rows(summaries), summaries[0]
    columns = (Column(name, justify="left" if name == "method" else "right") for name in rows[0])
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row.values())
    _print(table)
    print(f"\n{first['images']:,} test images; {first['attacks'][0]['images']:,} of them attacked.")
    if any(attack["flagged"] for summary in summaries for attack in summary["attacks"]):
        print("(!) A check for false robustness was flagged: see `anasyn evaluate --attack`.")


def _node(node: Record) -> str:
    return f"{node['accuracy']:.2%} of {node['images']:,}" if node["images"] else "no images"


def _threat(attack: Record) -> str:
    return f"{attack['norm']}:{attack['epsilon']:.4g}"


def format_share(value: float, record: Record) -> str:
    low, high = record["interval"]
    return f"{value:.2%} of {record['images']:,} images (95% interval {low:.2%} to {high:.2%})"
