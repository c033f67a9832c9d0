"""Data sets that are arrays on disk: npz, idx and SVHN's .mat files."""

import gzip
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.data.images import check_bytes
from anasyn.data.labels import named
from anasyn.data.sources import SPLIT_WORDS, Parts, Reading
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

IDX_ENDING = r"[-_.]idx\d-ubyte(\.gz)?"
NPZ_ROLES = {
    **dict.fromkeys(("x", "images"), "images"),
    **dict.fromkeys(("y", "labels"), "labels"),
    **dict.fromkeys(("groups", "group", "tracks", "track"), "groups"),
}


def read_npz(path: Path, reading: Reading) -> Parts:
    """Arrays named by a role and perhaps a split, such as `x_train` or `val_labels`."""
    reading.layout = "arrays"
    with reading.opening(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip
        check_bytes(sum(entry.file_size for entry in archive.zip.infolist()))
        keys = _npz_keys(archive.files)
        names = next((name for name in archive.files if name.lower() == "class_names"), None)
        used = {names, *(name for roles in keys.values() for name in roles.values())}
        reading.pass_over("array", [name for name in archive.files if name not in used])
        reading.classes_listed = names is not None
        parts: Parts = []
        for split, roles in keys.items():
            labels = named(archive[roles["labels"]], archive[names] if names else None)
            groups = archive[roles["groups"]] if "groups" in roles else None
            if groups is not None and len(groups) != len(labels):
                raise AnasynError(f"{roles['groups']} must be as long as {roles['labels']}.")
            parts.append((split, Split.of(archive[roles["images"]], labels, groups=groups)))
        return parts


def _npz_keys(names: list[str]) -> dict[str, dict[str, str]]:
    """For each split, the name of the array in each role. A name with no split is for training."""
    keys: dict[str, dict[str, str]] = {}
    for name in names:
        words = name.lower().split("_")
        roles = [NPZ_ROLES[word] for word in words if word in NPZ_ROLES]
        splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
        if len(roles) == 1 and len(splits) == len(words) - 1 <= 1:
            other = keys.setdefault(splits[0] if splits else "train", {}).setdefault(roles[0], name)
            if other != name:
                raise AnasynError(f"both {other} and {name} could be the {roles[0]}. Remove one.")
    if "train" not in keys:
        raise AnasynError(
            f"it has the arrays {', '.join(names) or '(none)'}, but needs x_train and y_train "
            "(x_test and y_test are optional), or images and labels."
        )
    for split, found in keys.items():
        if not found.keys() >= {"images", "labels"}:
            raise AnasynError(f"it needs both x_{split} and y_{split}, or images and labels.")
    return keys


def is_idx(path: Path) -> bool:
    return bool(re.search(f"{IDX_ENDING}$", path.name, re.IGNORECASE))


def read_idx_folder(folder: Path, reading: Reading) -> Parts:
    """Files named like MNIST's, gzipped or not."""

    def find(split: str, kind: str) -> Path | None:
        pattern = re.compile(rf"(?!\.)(.*[-_])?({split})[-_]{kind}{IDX_ENDING}", re.IGNORECASE)
        found = sorted(p for p in folder.iterdir() if p.is_file() and pattern.fullmatch(p.name))
        if len({path.name.lower().removesuffix(".gz") for path in found}) > 1:
            names = " and ".join(path.name for path in found[:2])
            raise AnasynError(f"{folder} holds more than one set ({names}). Give each a folder.")
        return found[0] if found else None

    reading.layout = "idx files"
    parts: Parts = []
    for split, words in {"train": "train", "test": "t10k|test"}.items():
        image_file, label_file = find(words, "images"), find(words, "labels")
        if image_file and label_file:
            images, labels = _read_idx(image_file, reading), _read_idx(label_file, reading)
            # EMNIST stores its 28x28 images column by column.
            if image_file.name.lower().startswith("emnist") and len(set(images.shape[1:])) == 1:
                images = images.swapaxes(1, -1)
                reading.notes.append(f"Turned the images of {image_file.name} upright.")
            with reading.opening(image_file):
                parts.append((split, Split.of(images, labels)))
        elif alone := image_file or label_file:
            missing = "labels" if image_file else "images"
            raise AnasynError(f"{alone} has no {missing} file beside it.")
        elif split == "train":
            raise AnasynError(f"{folder} has no train-images-idx3-ubyte, with or without .gz.")
    return parts


def _read_idx(path: Path, reading: Reading) -> NDArray[np.uint8]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with reading.opening(path), opener(path, "rb") as file:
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


def read_mat(path: Path, reading: Reading) -> Parts:
    """SVHN's layout: X is (height, width, channels, images), and the label 10 is the digit 0."""
    import scipy.io

    reading.layout = "SVHN's layout"
    with reading.opening(path, scipy.io.matlab.MatReadError, NotImplementedError, IndexError):
        variables = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path)}
        if not variables.keys() >= {"X", "y"} or len(variables["X"][0]) != 4:
            raise AnasynError("it needs X (height, width, channels, images) and y, as SVHN has.")
        sizes = (variables[name] for name in "Xy")
        check_bytes(sum(math.prod(shape) * (1 if kind == "uint8" else 8) for shape, kind in sizes))
        reading.pass_over("array", [name for name in variables if name not in ("X", "y")])
        arrays = scipy.io.loadmat(path, variable_names=("X", "y"))
        labels = arrays["y"].ravel()
        if np.isin(labels, range(1, 11)).all():
            reading.notes += [f"Read the label 10 in {path.name} as 0."] * (10 in labels)
            labels = labels.astype(int) % 10
        return [(None, Split.of(arrays["X"].transpose(3, 2, 0, 1), labels))]
