"""A comparison's result, and its table for a terminal or a spreadsheet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anasyn.api.comparison import Trial
from anasyn.progress import printable
from anasyn.report.advice import advise
from anasyn.report.text import Record, as_table, threat_name


@dataclass(frozen=True)
class Comparison:
    """What `anasyn.compare` measured. Print it for the table and the advice."""

    summaries: list[dict[str, Any]]
    """One for each row: the document that `anasyn compare --json` prints."""
    trials: dict[str, list[Trial]] = field(repr=False)
    """By each row's name, its model and evaluations for each seed."""

    @property
    def advice(self) -> list[str]:
        return advise(self.summaries)

    @property
    def flagged(self) -> bool:
        return any(attack["flagged"] for row in self.summaries for attack in row["attacks"])

    def __str__(self) -> str:
        first = self.summaries[0]
        notes = [
            f"{first['images']:,} test images; {first['attacks'][0]['images']:,} of them attacked. "
            "Brackets give 95% intervals."
        ]
        if self.flagged:
            notes.append(
                "(!) A check for false robustness was flagged: see `anasyn evaluate --attack`."
            )
        table, advice = as_table(shown_rows(self.summaries)), printable(" ".join(self.advice))
        return "\n\n".join([table, "\n".join(notes), advice])


def shown_rows(summaries: Sequence[Record]) -> list[dict[str, str]]:
    def share(record: Record, name: str) -> str:
        deviation = "" if record["deviation"] is None else f" ± {100 * record['deviation']:.1f}"
        interval = "-".join(f"{100 * end:.1f}" for end in record["interval"])
        return f"{record[name]:.1%}{deviation} ({interval}){' (!)' * record.get('flagged', False)}"

    def known(form: str, value: float | None) -> str:
        return "-" if value is None else form.format(value)

    def row(summary: Record) -> dict[str, str]:
        cells = {"method": summary["method"], "accuracy": share(summary, "accuracy")}
        for attack in summary["attacks"]:
            cells[f"robust {threat_name(attack)}"] = share(attack, "robust_accuracy")
            cells[f"proved {threat_name(attack)}"] = known("{:.1%}", attack["proved_accuracy"])
        return cells | {
            "searches": known("{:.1f}", summary["searches_per_image"]),
            "ms/image": f"{1000 / summary['images_per_second']:.3f}",
            "training": known("{:,.0f} s", summary["training_seconds"]),
        }

    return [row(summary) for summary in summaries]


def plain_rows(summaries: Sequence[Record]) -> list[dict[str, Any]]:
    """With one number in a cell."""

    def columns(record: Record, prefix: str = "") -> dict[str, Any]:
        low, high = record["interval"]
        left_out = "interval", "attacks", "norm", "epsilon"
        cells = {name: value for name, value in record.items() if name not in left_out}
        cells |= {"interval_low": low, "interval_high": high}
        return {prefix + name: value for name, value in cells.items()}

    rows = [columns(summary) for summary in summaries]
    for row, summary in zip(rows, summaries, strict=True):
        for attack in summary["attacks"]:
            row |= columns(attack, f"{threat_name(attack)} ")
    return rows
