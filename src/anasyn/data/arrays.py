"""Data sets that are arrays on disk: npz, idx and SVHN's .mat files."""

import gzip
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.data.sources import Source, check_bytes, reading
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

IDX_ENDING = r"[-_.]idx\d-ubyte(\.gz)?"
NPZ_KEYS = (
    ("x_{}", "y_{}"),
    ("{}_x", "{}_y"),
    ("{}_images", "{}_labels"),
    ("x", "y"),
    ("images", "labels"),
)


def read_npz(path: Path) -> Source:
    """Arrays named as in `NPZ_KEYS`, in any letter case, and optionally `class_names`."""
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip
        check_bytes(sum(entry.file_size for entry in archive.zip.infolist()))
        arrays = {name.lower(): archive[name] for name in archive.files}

    def split(keys: list[str], groups: str) -> Split:
        images, labels = keys
        if images not in arrays or labels not in arrays:
            raise AnasynError(f"it needs both {images} and {labels}.")
        labelled = named(arrays[labels], arrays.get("class_names"))
        return Split.of(arrays[images], labelled, groups=arrays.get(groups))

    with reading(path):
        for keys in NPZ_KEYS:
            train, test = ([key.format(part) for key in keys] for part in ("train", "test"))
            if train[0] in arrays:
                has_test = test != train and not arrays.keys().isdisjoint(test)
                groups = "groups" if test == train else "groups_train"
                return split(train, groups), split(test, "groups_test") if has_test else None
        raise AnasynError(
            f"it has the arrays {', '.join(arrays) or '(none)'}, but needs x_train and y_train "
            "(x_test and y_test are optional), or images and labels."
        )


def named(labels: NDArray[Any], names: NDArray[Any] | None) -> NDArray[Any]:
    if names is None or labels.dtype.kind in "US":
        return labels
    if not np.isin(labels, np.arange(len(names))).all():
        raise AnasynError(f"with class_names, labels must run from 0 to {len(names) - 1}.")
    if len(np.unique(names)) < len(names):
        raise AnasynError("class_names gives two classes the same name.")
    return np.asarray(names[labels.astype(int)])


def read_idx_folder(folder: Path) -> Source:
    """Files named like MNIST's, gzipped or not."""

    def find(part: str, kind: str) -> Path | None:
        pattern = re.compile(rf"(?!\.)(.*[-_])?({part})[-_]{kind}{IDX_ENDING}", re.I)
        found = sorted(p for p in folder.iterdir() if p.is_file() and pattern.fullmatch(p.name))
        if len({path.name.lower().removesuffix(".gz") for path in found}) > 1:
            names = " and ".join(path.name for path in found[:2])
            raise AnasynError(f"{folder} holds more than one set ({names}). Give each a folder.")
        return found[0] if found else None

    def split(part: str) -> Split | None:
        images, labels = find(part, "images"), find(part, "labels")
        if images and labels:
            arrays = _read_idx(images), _read_idx(labels)
            with reading(folder):
                return Split.of(*arrays)
        if alone := images or labels:
            raise AnasynError(f"{alone} has no {'labels' if images else 'images'} file beside it.")
        return None

    train = split("train")
    if train is None:
        raise AnasynError(f"{folder} has no train-images-idx3-ubyte, with or without .gz.")
    return train, split("t10k|test")


def _read_idx(path: Path) -> NDArray[np.uint8]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise AnasynError("it is not an idx file of unsigned bytes.")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4", count=magic[3]).tolist()
        check_bytes(promised := math.prod(shape))
        values = np.frombuffer(file.read(promised + 1), np.uint8)
        if len(values) != promised:
            found = "more" if len(values) > promised else f"{len(values):,}"
            raise AnasynError(
                f"it is truncated or damaged: its header promises {promised:,} values, "
                f"and it has {found}."
            )
        return values.reshape(shape)


def read_mat(path: Path) -> Split:
    """SVHN's layout: X is (height, width, channels, images), and the label 10 is the digit 0."""
    import scipy.io

    with reading(path, scipy.io.matlab.MatReadError, NotImplementedError, IndexError):
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path)}
        if len(shapes.get("X", ())) != 4 or "y" not in shapes:
            raise AnasynError("it needs X (height, width, channels, images) and y, as SVHN has.")
        check_bytes(math.prod(shapes["X"]))
        arrays = scipy.io.loadmat(path, variable_names=("X", "y"))
        labels = arrays["y"].ravel()
        if np.isin(labels, range(1, 11)).all():
            labels = labels.astype(int) % 10
        return Split.of(arrays["X"].transpose(3, 2, 0, 1), labels)
