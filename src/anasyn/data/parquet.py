"""Parquet files in Hugging Face's layout: a column of image files, and a column of labels."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from anasyn.data.images import check_bytes
from anasyn.data.labels import named
from anasyn.data.pictures import Encoded, Picture
from anasyn.data.sources import Listing, Parts, Reading, counted, split_named
from anasyn.errors import AnasynError, require

BYTES_PER_ROW = 200
"""What a row's Python objects take, however short its values are."""
BYTES_AT_ONCE = 8_000_000
"""Counting is quickest in batches that stay in the cache."""
UNLABELLED = -1


def read_parquet(path: Path, reading: Reading) -> Parts:
    require("parquet", "pyarrow")
    import pyarrow.parquet

    reading.layout = "parquet"
    with reading.opening(path, pyarrow.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        header = file.schema_arrow.names
        # Beside the images, Hugging Face's sets often have their former names or paths.
        stored = [name for name in header if name.lower() in ("image", "img")]
        choices = {"file": header if reading.file_column else stored or header}
        image, label, group, split = (
            None if (at := reading.column(names, role)) is None else names[at]
            for role in ("file", "label", "group", "split")
            for names in [choices.get(role, header)]
        )
        if not (image and label):
            raise AnasynError(
                f"it has the columns {', '.join(header)}, but needs image and label. "
                "Name them with --file-column and --label-column."
            )
        columns = [name for name in (image, label, group, split) if name]
        reading.pass_over("column", [name for name in header if name not in columns])
        _check_size(file, columns)
        table = file.read(columns)
        if empty := [name for name in columns if table[name].null_count]:
            raise AnasynError(f"some rows have no {empty[0]}.")

        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        classes = description.get("info", {}).get("features", {}).get(label, {}).get("names")
        labels = np.array(table[label].to_pylist())
        signed = not classes and set(labels.flat) == {-1, 1}  # two classes, and no missing label
        rows = np.flatnonzero((labels != UNLABELLED) | signed)
        if left_out := len(labels) - len(rows):
            count = counted(left_out, "unlabelled row")
            reading.notes.append(f"Passed over {count} of {path.name}, with the label -1.")
        labels = labels[rows]
        if classes and classes != [str(number) for number in range(len(classes))]:
            labels, reading.classes_listed = named(labels, np.array(classes)), True

        cells = {name: table[name].to_pylist() for name in columns if name != label}
        by_split: dict[str | None, list[int]] = {}
        for place, row in enumerate(rows):
            by_split.setdefault(split and _split(cells[split][row]), []).append(place)
        return [
            (
                name,
                Listing(
                    [_picture(cells[image][row], path, row) for row in rows[places]],
                    labels[places].tolist(),
                    [cells[group][row] for row in rows[places]] if group else None,
                ),
            )
            for name, places in by_split.items()
        ]


def _check_size(file: Any, columns: list[str]) -> None:
    """A value that repeats is stored once, so the true size must be counted, a batch at a time."""
    groups = [file.metadata.row_group(n) for n in range(file.metadata.num_row_groups)]
    total = BYTES_PER_ROW * file.metadata.num_rows
    check_bytes(total + sum(group.total_byte_size for group in groups))
    for number, group in enumerate(groups):
        at_once = max(1, BYTES_AT_ONCE // max(1, group.total_byte_size))  # no row is larger
        for batch in file.iter_batches(at_once, [number], columns, use_threads=False):
            check_bytes(total := total + batch.nbytes)


def _split(cell: object) -> str:
    if (split := split_named(str(cell))) is None:
        raise AnasynError(f"the split {cell!r} is not train, validation or test.")
    return split


def _picture(cell: Any, path: Path, row: int) -> Picture:
    """Bytes or a path, either bare or in a struct."""
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return Encoded(f"{path}, row {row}", content)
    if isinstance(content, str) and (path.parent / content).is_file():
        return path.parent / content
    raise AnasynError(f"row {row} holds neither an image nor the path of one.")
