"""Predictions as a table, JSON or CSV, each written a batch of records at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.cells import cell_len

from anasyn.files import replacing
from anasyn.progress import printable
from anasyn.report.text import Record, aligned, csv_rows

Write = Callable[[Sequence[Record]], None]

FORMS = {"file": "{}", "label": "{}", "confidence": "{:.1%}", "rejected": "{}", "radius": "{:.3f}"}
FORMS |= {"novelty": "{:.2f}"}


def table_printer(files: Iterable[str], classes: Iterable[object]) -> Write:
    """The columns are as wide as any of these could need. Numbers fit under their headings."""
    widest = {
        name: max(cell_len(printable(value)) for value in values)
        for name, values in {"file": files, "label": classes}.items()
    }
    is_first = True

    def write(records: Sequence[Record]) -> None:
        nonlocal is_first
        names = [name for name in FORMS if name in records[0]]
        widths = [max(len(name), widest.get(name, 0)) for name in names]
        rows = [[printable(FORMS[name].format(one[name])) for name in names] for one in records]
        print("\n".join(aligned(row, widths) for row in [names] * is_first + rows), flush=True)
        is_first = False

    return write


@contextmanager
def json_printer() -> Iterator[Write]:
    """One list, with a record on each line. After an error it is left open, and so is no JSON."""
    opening = "["

    def write(records: Sequence[Record]) -> None:
        nonlocal opening
        print(opening, ",\n".join(map(json.dumps, records)), sep="\n", end="", flush=True)
        opening = ","

    yield write
    print("\n]")


@contextmanager
def csv_writer(path: Path) -> Iterator[Write]:
    is_first = True

    def write(records: Sequence[Record]) -> None:
        nonlocal is_first
        append(csv_rows([list(records[0])] * is_first + [list(one.values()) for one in records]))
        is_first = False

    with replacing(path) as append:
        yield write
