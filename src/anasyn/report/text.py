"""Results as tables for a terminal, and as CSV. Users' names stay plain text in both."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.tree import Tree

from anasyn.data.sources import first_few
from anasyn.progress import printable

Record = Mapping[str, Any]

MAX_NAMES, MAX_COPIES, MAX_SUSPECTS = 12, 10, 50
"""In a terminal."""


def as_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Aligned by hand, since rich takes seconds over a row for each of many classes."""
    lines = [[*map(printable, cells)] for cells in (rows[0], *(row.values() for row in rows))]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(aligned(line, widths) for line in lines)


def aligned(line: Sequence[str], widths: Sequence[int]) -> str:
    """The first cell to the left, and the others to the right."""
    gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
    return "  ".join([line[0] + gaps[0], *map(str.__add__, gaps[1:], line[1:])])


def print_tree(nodes: Sequence[tuple[Sequence[Any], Sequence[Any], str]]) -> None:
    """Each of (left classes, right classes, note) under its parent. Parents come first."""
    parents: dict[frozenset[Any], Tree] = {}
    for left, right, note in nodes:
        text = printable(f"{first_few(left, MAX_NAMES)} / {first_few(right, MAX_NAMES)}  ({note})")
        parent = parents.get(frozenset([*left, *right]))
        branch = parent.add(text) if parent else Tree(text)
        parents[frozenset(left)] = parents[frozenset(right)] = branch
    # Names stay plain text, and lines are never wrapped.
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    console.print(next(iter(parents.values())))


def to_csv(records: Sequence[Record], columns: Sequence[str] = ()) -> bytes:
    """`columns` are the records' keys, and are needed if there may be no record."""
    return csv_rows([columns or list(records[0]), *(record.values() for record in records)])


def csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """A spreadsheet runs a cell that starts like a formula, so those get a leading apostrophe."""

    def cell(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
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
        print(f"\n{threat_name(attack)} robust accuracy: {robust}")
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
        print(f"  accepted under {threat_name(attack)}: {format_share(attack['accepted'], attack)}")
        if attack["proved_rejected"] is not None:
            print(f"    proved to stay rejected: {attack['proved_rejected']:.2%}")


def print_check(summary: Record) -> None:
    def name(entry: Record) -> str:
        return str(entry["file"] or f"{entry['split']} image {entry['index']}")

    copies, suspects = summary["copies"], summary["suspects"]
    classes = sum(some["across_classes"] for some in copies)
    splits = sum(some["across_splits"] for some in copies)
    print(f"Sets of copies: {len(copies):,}; {classes:,} span classes, and {splits:,} span splits.")
    for some in copies[:MAX_COPIES]:
        names = [f"{name(entry)} ({entry['label']})" for entry in some["images"]]
        print(printable(f"  {first_few(names, 4)}"))
    print(f"\nLabels that are probably wrong: {len(suspects):,} of {summary['images']:,}.")
    rows = [
        {
            "file": name(one),
            "label": str(one["label"]),
            "suggested": str(one["suggested"]),
            "confidence": f"{one['confidence']:.1%}",
        }
        for one in suspects[:MAX_SUSPECTS]
    ]
    if rows:
        print(as_table(rows))
    if len(copies) > MAX_COPIES or len(suspects) > MAX_SUSPECTS:
        print("\nThose are the worst. --json and --out give all.")
    if unchecked := summary["unchecked"]:
        print(f"Not judged, as their classes have nothing else to learn from: {unchecked:,}.")


def _node(node: Record) -> str:
    return f"{node['accuracy']:.2%} of {node['images']:,}" if node["images"] else "no images"


def threat_name(attack: Record) -> str:
    return f"{attack['norm']}:{attack['epsilon']:.4g}"


def format_share(value: float, record: Record) -> str:
    low, high = record["interval"]
    return f"{value:.2%} of {record['images']:,} images (95% interval {low:.2%} to {high:.2%})"
