"""CSV files: of file names and labels, or of pixels and labels."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from anasyn.data.folders import is_picture, subfolders, visible
from anasyn.data.images import check_bytes
from anasyn.data.pixel_rows import as_images, as_numbers
from anasyn.data.sources import Listing, Parts, Reading, column_key, first_few, split_named, tidy
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

ROW_NUMBERS = ("", "id", "index", "unnamed0")
SEPARATORS = ",;\t|"
TITLE_LINES = 30
MIN_PIXEL_COLUMNS = 16
"""Beside folders, a narrower table that names no files is taken for a note."""
MISSING = re.compile(r"|NaN|nan|N/A|n/a|NULL|<NA>|#(N/A|DIV/0!|NAME\?|NUM!|REF!|VALUE!)")
"""What programs write for a missing value. `None` and `NA` may well be classes."""

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def could_be_data(path: Path, reading: Reading) -> bool:
    """False for a table that neither names pictures nor holds pixels, such as a list of classes."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = file.read(100_000).splitlines()[:TITLE_LINES]
    return any(
        (reading.columns(cells, "label") and len(cells) > MIN_PIXEL_COLUMNS)
        or (reading.columns(cells, "label") and reading.columns(cells, "file"))
        or any(is_picture(Path(cell)) for cell in cells)
        for line in lines
        for cells in _readings_of(line).values()
    )


def read_csv(path: Path, reading: Reading) -> Parts:
    """The rows as one part or, if there is a column `split`, as a named part for each value."""
    with reading.opening(path, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        check_bytes(path.stat().st_size)
        try:
            return _parts(*_table(file, reading), path, reading)
        except UnicodeDecodeError:
            raise AnasynError("it is not UTF-8 text. Save it as CSV UTF-8.") from None


def _readings_of(line: str) -> dict[str, list[str]]:
    """The line's cells under each separator that gives at least two."""
    rows = {s: next(csv.reader([line], delimiter=s, skipinitialspace=True), []) for s in SEPARATORS}
    return {s: [c.strip() for c in row] for s, row in rows.items() if sum(map(bool, row)) > 1}


def _table(lines: Iterator[str], reading: Reading) -> tuple[list[str], Iterator[Row]]:
    """The header is the first line that has a label column and another, under any separator."""
    widest: list[str] = []
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        for separator, header in _readings_of(line).items():
            if reading.columns(header, "label"):
                reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                rows = ((number + reader.line_num, [c.strip() for c in row]) for row in reader)
                return header, (row for row in rows if any(row[1]) and row[1] != header)
            widest = max(widest, header, key=len)
    raise AnasynError(
        f"it needs a header with a column {reading.label_column or 'label'}, and has "
        f"{first_few(widest) or 'none'}. Name the column of class names with --label-column."
    )


def _parts(header: list[str], rows: Iterable[Row], path: Path, reading: Reading) -> Parts:
    label, file, group, split = roles = [
        reading.column(header, role) for role in ("label", "file", "group", "split")
    ]
    assert label is not None
    others = [column for column in range(len(header)) if column not in roles]
    pixels = [c for c in others if file is None and column_key(header[c]) not in ROW_NUMBERS]
    unused = sorted(set(others) - set(pixels))
    reading.pass_over("column", [header[column] for column in unused if header[column]])
    reading.layout = "a table of " + ("pixels" if file is None else "files")
    if file is None and not pixels:
        raise AnasynError("it has no column file, nor pixels. Name it with --file-column.")
    find, pixel_names = _file_finder(path), [header[column] for column in pixels]
    images: list[Any] = []
    first_labels: dict[Path, str] = {}
    labels, groups, splits = [], [], []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise AnasynError(f"line {line} has more cells than the header. Quote the long one.")
        cells += [""] * (len(header) - len(cells))
        for column in (label, file, split):
            if column is not None and MISSING.fullmatch(cells[column]):
                raise AnasynError(f"line {line} has no {header[column]}.")
        if split is not None and not split_named(cells[split]):
            raise AnasynError(f"line {line}: {cells[split]!r} is not train, validation or test.")
        labels.append(tidy(cells[label]))
        if file is None:
            images.append(as_numbers(line, [cells[column] for column in pixels], pixel_names))
        else:
            images.append(find(line, cells[file]))
            if (first := first_labels.setdefault(images[-1], labels[-1])) != labels[-1]:
                raise AnasynError(
                    f"line {line} gives {cells[file]} a second label: {first!r} and {labels[-1]!r}."
                )
        if group is not None:  # a row with no group is one by itself
            alone = f"line {line}" if file is None else cells[file]
            groups.append(alone if MISSING.fullmatch(cells[group]) else cells[group])
        splits.append(None if split is None else split_named(cells[split]))
    if not images:
        raise AnasynError("it has a header, but no rows.")
    if file is None:
        stack = as_images(np.array(images), pixel_names)
    else:
        stack = np.array(images, dtype=object)
    names = np.array(_whole_numbers(labels, reading))
    parts: Parts = []
    for name in dict.fromkeys(splits):
        chosen = np.array(splits) == name
        linked = np.array(groups)[chosen].tolist() if groups else None
        if file is None:
            parts.append((name, Split.of(stack[chosen], names[chosen], groups=linked)))
        else:
            parts.append((name, Listing(stack[chosen].tolist(), names[chosen].tolist(), linked)))
    return parts


def _whole_numbers(labels: list[str], reading: Reading) -> list[str]:
    """7.0 is the class 7. 7,000 and 7.000 may be thousands, and stay as they are."""
    short = {label: re.sub(r"^(-?\d+)[.,](?!000$)0+$", r"\1", label) for label in set(labels)}
    merged = sorted(label for label, name in short.items() if name != label and name in short)
    if merged:
        reading.notes.append(f"Read {first_few(merged)} as the same classes without the zeros.")
    return [short[label] for label in labels]


def _file_finder(table: Path) -> Callable[[int, str], Path]:
    """A file lies beside the table, or else in one folder beside it. Its ending may be left out."""
    own_folders = [table.parent, table.with_suffix("")]

    @functools.cache
    def pictures_by_name(folder: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in filter(is_picture, visible(folder) if folder.is_dir() else ()):
            for name in (path.name, path.stem):
                found.setdefault(tidy(name), []).append(path)
        return found

    def matches(path: Path) -> list[Path]:
        return [path] if path.is_file() else pictures_by_name(path.parent).get(tidy(path.name), [])

    other_folders = functools.cache(lambda: subfolders(table.parent))

    def find(line: int, name: str) -> Path:
        relative = name.replace("\\", "/")
        found = next(filter(None, (matches(folder / relative) for folder in own_folders)), None)
        found = found or [path for folder in other_folders() for path in matches(folder / relative)]
        if not found:
            raise AnasynError(f"line {line}: {name} does not exist.")
        if len(found) > 1:
            raise AnasynError(f"line {line}: {name} could be {found[0]} or {found[1]}. Say which.")
        return found[0]

    return find
