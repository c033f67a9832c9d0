"""Which reader a path needs, and which of its parts train and which test."""

import re
from pathlib import Path

import numpy as np
import torch

from anasyn.data.arrays import IDX_ENDING, read_idx_folder, read_mat, read_npz
from anasyn.data.folders import is_picture, read_class_folders, visible
from anasyn.data.images import to_unit
from anasyn.data.parquet import read_parquet
from anasyn.data.sources import SPLIT_WORDS, Listing, Part, Source, roles, split_named
from anasyn.data.splits import Split
from anasyn.data.tables import read_csv
from anasyn.errors import AnasynError

TABLES = (".csv", ".tsv")
Parts = list[tuple[str | None, Part]]
"""Each with the name of its split, if it has one."""


def read_path(path: Path) -> Source:
    if path.suffix.lower() == ".npz" and path.is_file():
        return read_npz(path)
    if not path.is_dir():
        return _sides(_read_file(path), path)
    entries = visible(path)
    if any(re.search(f"{IDX_ENDING}$", entry.name, re.I) for entry in entries):
        return read_idx_folder(path)
    folders = [entry for entry in entries if entry.is_dir()]
    alone = len(folders) == 1 and not _data_files(path) and not any(map(is_picture, entries))
    if alone and _only_wraps(folders[0]):
        return read_path(folders[0])
    return _sides(_read_folder(path), path)


def _only_wraps(folder: Path) -> bool:
    """As the top folder of a zip file does. One that holds pictures is a class."""
    names = (entry.name for entry in visible(folder))
    return (
        any(entry.is_dir() for entry in visible(folder))
        or bool(_data_files(folder))
        or any(re.search(f"{IDX_ENDING}$", name, re.I) for name in names)
    )


def _data_files(
    folder: Path, endings: tuple[str, ...] = (".parquet", ".mat", *TABLES)
) -> list[Path]:
    return [p for p in visible(folder) if p.suffix.lower() in endings and p.is_file()]


def _read_file(path: Path) -> Parts:
    ending = path.suffix.lower()
    if ending in TABLES:
        return read_csv(path)
    if ending in (".parquet", ".mat"):
        return [(None, read_mat(path) if ending == ".mat" else read_parquet(path))]
    raise AnasynError(f"{path} is not a folder, nor a csv, parquet, npz, mat or zip file.")


def _read_folder(folder: Path, split: str | None = None) -> Parts:
    folders = [entry for entry in visible(folder) if entry.is_dir()]
    words = {word for names in SPLIT_WORDS.values() for word in names}
    splits = [entry for entry in folders if entry.name.lower() in words and split is None]
    # A folder `train` that holds nothing but pictures, beside `car` and `bus`, is a class.
    nested = [entry for entry in splits if _only_wraps(entry)]
    has_splits = any(split_named(entry.name) == "train" for entry in nested) or splits == folders
    # Class folders win over a CSV beside them, which can still be named itself.
    has_classes = bool(nested) if has_splits else len(folders) > 1
    files = _data_files(folder, (".parquet", ".mat"))
    files = files or ([] if has_classes else _data_files(folder, TABLES))
    if files:
        if len(files) > 1 and files[0].suffix.lower() != ".parquet":
            files = _named_files(files)
        return [
            (name or split or split_named(file.stem), part)
            for file in files
            for name, part in _read_file(file)
        ]
    if splits and has_splits:
        if strays := [entry for entry in folders if entry not in splits]:
            raise AnasynError(f"{strays[0]} lies beside {splits[0].name}. Move it inside, or away.")
        return [part for entry in splits for part in _read_folder(entry, split_named(entry.name))]
    return [(split, read_class_folders(folder, may_be_empty=split not in (None, "train")))]


def _named_files(files: list[Path]) -> list[Path]:
    """Of several files, those named after a split. SVHN's `extra` is not, and is left out."""
    chosen = [file for file in files if split_named(file.stem)]
    if not chosen:
        raise AnasynError(f"{files[0].parent} has {files[0].name} and {files[1].name}. Name one.")
    return chosen


def _sides(parts: Parts, path: Path) -> Source:
    train, test = ([parts[n][1] for n in side] for side in roles([name for name, _ in parts]))
    return _joined(train, path), _joined(test, path) if test else None


def _joined(parts: list[Part], path: Path) -> Part:
    if len(parts) == 1:
        return parts[0]
    labels = np.concatenate([part.labels for part in parts])
    linked = [part.groups for part in parts if part.groups is not None]
    if 0 < len(linked) < len(parts):
        raise AnasynError(f"In {path}, only some of the files have a group column.")
    groups = np.concatenate(linked) if linked else None
    if all(isinstance(part, Listing) for part in parts):
        pictures = [image for part in parts if isinstance(part, Listing) for image in part.images]
        return Listing(pictures, labels.tolist(), None if groups is None else groups.tolist())
    arrays = [part for part in parts if isinstance(part, Split)]
    if len(arrays) < len(parts) or len({part.shape for part in arrays}) > 1:
        raise AnasynError(f"The files in {path} hold images of different kinds or sizes.")
    mixed = len({part.images.dtype for part in arrays}) > 1
    return Split(
        torch.cat([to_unit(p.images) if mixed else p.images for p in arrays]), labels, groups
    )
