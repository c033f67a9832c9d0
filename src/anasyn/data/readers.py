"""Data sets on disk. A reader returns the training split and, if there is one, the test split."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.data.splits import Split
from anasyn.errors import AnasynError

NPZ_KEYS = (
    ("x_{}", "y_{}"),
    ("{}_x", "{}_y"),
    ("{}_images", "{}_labels"),
    ("x", "y"),
    ("images", "labels"),
)


def read_npz(path: Path) -> tuple[Split, Split | None]:
    """Arrays named as in `NPZ_KEYS`, in any letter case, and optionally `class_names`."""
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        arrays = {name.lower(): archive[name] for name in archive.files}

    def split(images: str, labels: str) -> Split:
        if images not in arrays or labels not in arrays:
            raise AnasynError(f"it needs both {images} and {labels}.")
        return Split.of(arrays[images], _named(arrays[labels], arrays.get("class_names")))

    with _reading(path):
        for keys in NPZ_KEYS:
            train, test = ([key.format(part) for key in keys] for part in ("train", "test"))
            if train[0] in arrays:
                has_test = test != train and not arrays.keys().isdisjoint(test)
                return split(*train), split(*test) if has_test else None
        raise AnasynError(
            f"it has the arrays {', '.join(arrays) or '(none)'}, but needs x_train and y_train "
            "(x_test and y_test are optional), or images and labels."
        )


def _named(labels: NDArray[Any], names: NDArray[Any] | None) -> NDArray[Any]:
    if names is None or labels.dtype.kind in "US":
        return labels
    if not np.isin(labels, np.arange(len(names))).all():
        raise AnasynError(f"with class_names, labels must run from 0 to {len(names) - 1}.")
    if len(np.unique(names)) < len(names):
        raise AnasynError("class_names gives two classes the same name.")
    return np.asarray(names[labels.astype(int)])


def read_idx_folder(folder: Path) -> tuple[Split, Split | None]:
    """Files named like MNIST's, gzipped or not."""

    def find(part: str, kind: str) -> Path | None:
        pattern = re.compile(rf"(?!\.)(.*[-_])?({part})[-_]{kind}[-_.]idx\d-ubyte(\.gz)?", re.I)
        found = sorted(p for p in folder.iterdir() if p.is_file() and pattern.fullmatch(p.name))
        if len({path.name.lower().removesuffix(".gz") for path in found}) > 1:
            names = " and ".join(path.name for path in found[:2])
            raise AnasynError(f"{folder} holds more than one set ({names}). Give each a folder.")
        return found[0] if found else None

    def split(part: str) -> Split | None:
        images, labels = find(part, "images"), find(part, "labels")
        if images and labels:
            arrays = _read_idx(images), _read_idx(labels)
            with _reading(folder):
                return Split.of(*arrays)
        if alone := images or labels:
            raise AnasynError(f"{alone} has no {'labels' if images else 'images'} file beside it.")
        return None

    train = split("train")
    if train is None:
        raise AnasynError(f"{folder} has no train-images-idx3-ubyte, with or without .gz.")
    return train, split("t10k|test")


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with _reading(path):
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise AnasynError("it is not an idx file of unsigned bytes.")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise AnasynError(
                f"it is truncated or damaged: its header promises {math.prod(shape):,} values, "
                f"and it has {len(values):,}."
            )
        return values.reshape(shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name `path` in whatever goes wrong."""
    try:
        yield
    except AnasynError as error:
        raise AnasynError(f"{path}: {error}") from error
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise AnasynError(f"{path} is truncated or unreadable ({error}).") from error
