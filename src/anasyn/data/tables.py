"""CSV files: of file names and labels, or of pixels and labels."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from anasyn.data.sources import (
    GROUP_COLUMNS,
    LABEL_COLUMNS,
    Listing,
    Part,
    check_bytes,
    find_column,
    reading,
    split_named,
    tidy,
)
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

FILE_COLUMNS = ("file", "filename", "path", "filepath", "imagepath", "imagename", "image", "img")
ROW_NUMBERS = ("", "id", "index", "unnamed0")
SEPARATORS = ",;\t|"
TITLE_LINES = 30

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_csv(path: Path) -> list[tuple[str | None, Part]]:
    """The rows as one part or, if there is a column `split`, as a named part for each value."""
    with reading(path, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        check_bytes(path.stat().st_size)
        try:
            header, rows = _table(file)
            return _parts(header, rows, path)
        except UnicodeDecodeError:
            raise AnasynError("it is not UTF-8 text. Save it as CSV UTF-8.") from None


def _table(lines: Iterator[str]) -> tuple[list[str], Iterator[Row]]:
    """The header is the first line that has a label column and another, under any separator."""
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        for separator in SEPARATORS:
            header = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if sum(map(bool, header)) > 1 and find_column(header, LABEL_COLUMNS) is not None:
                reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                rows = ((number + reader.line_num, [c.strip() for c in row]) for row in reader)
                return header, (row for row in rows if any(row[1]) and row[1] != header)
    raise AnasynError("it needs a header with a column label, beside a column file or the pixels.")


def _parts(header: list[str], rows: Iterable[Row], path: Path) -> list[tuple[str | None, Part]]:
    label, file, group, split = (
        find_column(header, names)
        for names in (LABEL_COLUMNS, FILE_COLUMNS, GROUP_COLUMNS, ("split",))
    )
    assert label is not None
    pixels = [
        column
        for column, name in enumerate(header)
        if column not in (label, group, split) and find_column([name], ROW_NUMBERS) is None
    ]
    images, labels, groups, splits = [], [], [], []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise AnasynError(f"line {line} has more cells than the header. Quote the long one.")
        cells += [""] * (len(header) - len(cells))
        for column in (label, file, split):
            if column is not None and not cells[column]:
                raise AnasynError(f"line {line} has no {header[column]}.")
        if split is not None and not split_named(cells[split]):
            raise AnasynError(f"line {line}: {cells[split]!r} is not train, validation or test.")
        images.append(
            _numbers(line, cells, pixels) if file is None else _file(line, cells[file], path)
        )
        labels.append(re.sub(r"^(-?\d+)[.,]0+$", r"\1", tidy(cells[label])))  # 7.0 is 7
        groups.append((group is not None and cells[group]) or f"line {line}")
        splits.append(None if split is None else split_named(cells[split]))
    if not images:
        raise AnasynError("it has a header, but no rows.")
    _check_spelling(labels)
    stack = np.array(images, dtype=object) if file is not None else _stacked(np.array(images))
    parts: list[tuple[str | None, Part]] = []
    for name in dict.fromkeys(splits):
        chosen = np.array(splits) == name
        some = np.array(labels)[chosen].tolist()
        linked = None if group is None else np.array(groups)[chosen].tolist()
        if file is None:
            parts.append((name, Split.of(stack[chosen], some, groups=linked)))
        else:
            parts.append((name, Listing(stack[chosen].tolist(), some, linked)))
    return parts


def _file(line: int, name: str, table: Path) -> Path:
    """Beside the CSV, or else in the one folder beside it that has such a file."""
    relative = name.replace("\\", "/")
    for folder in (table.parent, table.with_suffix("")):
        if (folder / relative).is_file():
            return folder / relative
    found = [
        folder / relative for folder in table.parent.iterdir() if (folder / relative).is_file()
    ]
    if len(found) != 1:
        cause = "is in several folders. Give its folder too" if found else "does not exist"
        raise AnasynError(f"line {line}: {name} {cause}.")
    return found[0]


def _numbers(line: int, cells: list[str], columns: list[int]) -> np.ndarray:
    try:
        return np.array([cells[column].replace(",", ".") for column in columns], dtype=np.float32)
    except ValueError as error:
        raise AnasynError(
            f"line {line} has a pixel that is not a number ({error}). "
            "If the table lists image files, name that column file."
        ) from None


def _stacked(rows: np.ndarray) -> np.ndarray:
    """Square images, grey or with each pixel's three channels together, from 0 to 1 or to 255."""
    channels = next(
        (c for c in (1, 3) if math.isqrt(rows.shape[1] // c) ** 2 * c == rows.shape[1]), 0
    )
    if not channels or rows.shape[1] < 4:
        raise AnasynError(
            f"its {rows.shape[1]} columns of pixels do not make a square image. Remove other "
            "columns, or save the images as an npz file."
        )
    side = math.isqrt(rows.shape[1] // channels)
    images = rows.reshape(-1, side, side, channels)
    whole = (
        images.max() > 1 and images.min() >= 0 and images.max() <= 255 and not (images % 1).any()
    )
    return images.astype(np.uint8) if whole else images


def _check_spelling(labels: list[str]) -> None:
    """A and a may well be two classes. Cat and cat are one, or a mistake."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        other = spellings.setdefault(" ".join(label.casefold().split()), label)
        if other != label and len(label) > 1:
            raise AnasynError(
                f"it has the labels {other!r} and {label!r}. Spell each class one way."
            )
