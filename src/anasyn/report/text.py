"""Results as tables for a terminal, and as CSV. Users' names stay plain text in both."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anasyn.progress import printable

Record = Mapping[str, Any]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 1000).print(table)


def print_predictions(records: Sequence[Record]) -> None:
    forms = {"file": "{}", "label": "{}", "confidence": "{:.1%}", "rejected": "{}", "radius": "{}"}
    names = [name for name in forms if name in records[0]]
    print_table(names, ([forms[name].format(record[name]) for name in names] for record in records))
    if "radius" in names:
        print(
            "\nNo change of L2 size below the radius, in the model's pixels, can alter the label."
        )


def to_csv(records: Sequence[Record]) -> bytes:
    """A spreadsheet runs a cell that starts like a formula, so those get a leading apostrophe."""

    def cell(value: object) -> object:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    text = io.StringIO()
    rows = [[cell(value) for value in record.values()] for record in records]
    csv.writer(text).writerows([list(records[0]), *rows])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def print_evaluation(summary: Record) -> None:
    print(f"accuracy: {_share(summary['accuracy'], summary)}")
    print(
        f"speed: {summary['images_per_second']:,.0f} images/s, "
        f"{summary['searches_per_image']:.3g} searches per image"
    )
    for attack in summary["attacks"]:
        print(f"\n{_threat(attack)} robust accuracy: {_share(attack['robust_accuracy'], attack)}")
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


def print_comparison(summaries: Sequence[Record]) -> None:
    def mean(record: Record, name: str) -> str:
        deviation = "" if record["deviation"] is None else f" ± {100 * record['deviation']:.1f}"
        return f"{record[name]:.1%}{deviation}{' (!)' if record.get('flagged') else ''}"

    def row(summary: Record) -> dict[str, str]:
        cells = {"method": summary["method"], "accuracy": mean(summary, "accuracy")}
        for attack in summary["attacks"]:
            proved = attack["proved_accuracy"]
            cells[f"robust\n{_threat(attack)}"] = mean(attack, "robust_accuracy")
            cells[f"proved\n{_threat(attack)}"] = "-" if proved is None else f"{proved:.1%}"
        return cells | {
            "searches": f"{summary['searches_per_image']:.3g}",
            "images/s": f"{summary['images_per_second']:,.0f}",
            "training": f"{summary['training_seconds']:,.0f} s",
        }

    first = summaries[0]
    print_table(list(row(first)), (list(row(summary).values()) for summary in summaries))
    print(f"\n{first['images']:,} test images; {first['attacks'][0]['images']:,} of them attacked.")
    if any(attack["flagged"] for summary in summaries for attack in summary["attacks"]):
        print("(!) A check for false robustness was flagged: see `anasyn evaluate --attack`.")


def _threat(attack: Record) -> str:
    return f"{attack['norm']}:{attack['epsilon']:.4g}"


def _share(value: float, record: Record) -> str:
    low, high = record["interval"]
    return f"{value:.2%} of {record['images']:,} images (95% interval {low:.2%} to {high:.2%})"
