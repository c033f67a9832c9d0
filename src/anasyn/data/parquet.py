"""Parquet files in Hugging Face's layout: a column of image files, and a column of labels."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from anasyn.data.arrays import named
from anasyn.data.pictures import Encoded, Picture
from anasyn.data.sources import (
    GROUP_COLUMNS,
    LABEL_COLUMNS,
    Listing,
    check_bytes,
    find_column,
    reading,
)
from anasyn.errors import AnasynError, require


def read_parquet(path: Path) -> Listing:
    require("parquet", "pyarrow")
    import pyarrow.parquet

    with reading(path, pyarrow.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        groups = (file.metadata.row_group(n) for n in range(file.metadata.num_row_groups))
        check_bytes(sum(group.total_byte_size for group in groups))
        names = file.schema_arrow.names
        image, label, group = (
            None if (column := find_column(names, options)) is None else names[column]
            for options in (("image", "img"), (*LABEL_COLUMNS, "finelabel"), GROUP_COLUMNS)
        )
        if not (image and label):
            raise AnasynError(f"it has the columns {', '.join(names)}, but needs image and label.")
        table = file.read([name for name in (image, label, group) if name])
        if empty := [name for name in table.column_names if table[name].null_count]:
            raise AnasynError(f"some rows have no {empty[0]}.")
        labels = np.array(table[label].to_pylist())
        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        classes = description.get("info", {}).get("features", {}).get(label, {}).get("names")
        if classes and classes != [str(number) for number in range(len(classes))]:
            labels = named(labels, np.array(classes))
        pictures = [_picture(cell, path, row) for row, cell in enumerate(table[image].to_pylist())]
        return Listing(pictures, labels.tolist(), table[group].to_pylist() if group else None)


def _picture(cell: Any, path: Path, row: int) -> Picture:
    """Bytes or a path, either bare or in a struct."""
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return Encoded(f"{path}, row {row}", content)
    if isinstance(content, str):
        return path.parent / content
    raise AnasynError(f"row {row} holds neither an image file nor its path.")
