"""Which reader a path needs. A folder that could be read in two ways is refused."""

import re
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anasyn.data.arrays import is_idx, read_idx_folder, read_mat, read_npz
from anasyn.data.folders import (
    files_in,
    is_picture,
    read_class_folders,
    read_named_files,
    subfolders,
    visible,
)
from anasyn.data.images import check_bytes
from anasyn.data.parquet import read_parquet
from anasyn.data.sources import SPLIT_WORDS, Listing, Parts, Reading, first_few, split_named
from anasyn.data.tables import could_be_data, read_csv
from anasyn.errors import AnasynError
from anasyn.guard import reads_data_folder

TABLES = (".csv", ".tsv")
READERS = {".parquet": read_parquet, ".mat": read_mat, **dict.fromkeys(TABLES, read_csv)}
"""For the files that a folder may hold."""
INNERMOST_FOLDER = "--label-pattern '([^/]+)/[^/]+$'"
OUTERMOST_FOLDER = "--label-pattern '^([^/]+)/'"


@contextmanager
def opened_path(path: Path, reading: Reading) -> Iterator[Parts]:
    """A zip file's pictures exist only inside this block."""
    if not (path.suffix.lower() == ".zip" and path.is_file()):
        yield _read_path(path, reading)
        return
    with tempfile.TemporaryDirectory() as folder:
        _unzip(path, Path(folder), reading)
        reading.unpacked = folder, str(path)
        try:
            parts = _read_path(Path(folder), reading)
            reading.notes[:] = (note.replace(folder, str(path)) for note in reading.notes)
            yield parts
        except AnasynError as error:
            raise AnasynError(str(error).replace(folder, str(path))) from error


def _unzip(path: Path, folder: Path, reading: Reading) -> None:
    with reading.opening(path, RuntimeError):
        try:
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            raise AnasynError("its names are not UTF-8. Unpack it, and name the folder.") from None
        with archive:
            entries = archive.infolist()
            check_bytes(sum(entry.file_size for entry in entries))
            for entry in entries:
                entry.filename = entry.filename.replace("\\", "/")  # as older Windows tools write
                if not entry.is_dir() and (folder / entry.filename.lstrip("/")).is_file():
                    raise AnasynError(f"it holds {entry.filename} twice. Remove one.")
                archive.extract(entry, folder)


def _read_path(path: Path, reading: Reading) -> Parts:
    """Whatever lies among the data and was not read is reported."""
    if path.is_dir():
        reads_data_folder(path, lambda out: is_picture(out) or out.suffix.lower() in READERS)
        present = list(files_in(path))  # this also stops at links that loop
        parts = _read_folder(path, reading)
    else:
        reader = (READERS | {".npz": read_npz}).get(path.suffix.lower())
        if reader is None or not path.is_file():
            raise AnasynError(f"{path} is not a folder, nor a csv, parquet, npz, mat or zip file.")
        present, parts = [], reader(path, reading)
    listings = (part.images for _, part in parts if isinstance(part, Listing))
    pictures = {image for images in listings for image in images if isinstance(image, Path)}
    top = path if path.is_dir() else path.parent
    if not path.is_dir():
        folders = sorted({picture.parent for picture in pictures})
        present = [file for folder in folders for file in visible(folder) if is_picture(file)]
    unread = [file for file in present if file not in pictures and file not in reading.files]
    reading.pass_over("file", [f.relative_to(top) if f.is_relative_to(top) else f for f in unread])
    return parts


def _read_folder(folder: Path, reading: Reading, split: str | None = None) -> Parts:
    folders = subfolders(folder)
    has_pictures = any(is_picture(entry) and entry not in folders for entry in visible(folder))
    if any(map(is_idx, visible(folder))) and not reading.label_pattern:
        return read_idx_folder(folder, reading)
    if files := _data_files(folder, reading):
        return [
            (name or split or split_named(file.stem), part)
            for file in _one_set_of(files)
            for name, part in READERS[file.suffix.lower()](file, reading)
        ]
    if split is None and not has_pictures and (splits := _split_folders(folders, reading)):
        return [part for s in splits for part in _read_folder(s, reading, split_named(s.name))]
    # The top folder of a zip file only wraps the data. One that holds pictures is a class.
    if len(folders) == 1 and not has_pictures and _holds_more_than_pictures(folders[0], reading):
        return _read_folder(folders[0], reading, split)
    if reading.label_pattern:
        reading.layout = "pictures labelled by their names"
        return [(split, read_named_files(folder, reading.label_pattern))]
    _check_are_classes(folders, reading)
    reading.layout = "a folder for each class"
    return [(split, read_class_folders(folder, may_be_empty=split not in (None, "train")))]


def _data_files(folder: Path, reading: Reading) -> list[Path]:
    """The files that hold the folder's data or labels, if any do. Other tables are notes."""
    files = [p for p in visible(folder) if p.suffix.lower() in READERS and p.is_file()]
    if reading.label_pattern or not files:
        return []
    data = [f for f in files if f.suffix.lower() not in TABLES or could_be_data(f, reading)]
    if reading.label_column or reading.file_column:
        return data or files
    folders = subfolders(folder)
    splits = [entry for entry in folders if split_named(entry.name)]
    if any(split_named(entry.name) == "train" for entry in splits) and _mostly(splits, folders):
        has_classes = any(len(subfolders(entry)) > 1 for entry in splits)
    else:
        has_classes = sum(any(map(is_picture, files_in(entry))) for entry in folders) > 1
    if data and has_classes:
        raise AnasynError(
            f"The labels in {folder} could come from {data[0].name} or from the folders' names. "
            f"For the first, name that file or give --label-column; for the second, give "
            f"{INNERMOST_FOLDER}."
        )
    wraps = any(_holds_more_than_pictures(entry, reading) for entry in folders)
    return data or ([] if has_classes or wraps else files)


def _one_set_of(files: list[Path]) -> list[Path]:
    """Of several files, those that make up one data set. Shards are joined.

    Where some are named after a split, others (SVHN's `extra`, a corrupted test set) are left out.
    """
    by_split: dict[str | None, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        name = re.sub(r"-\d+-of-\d+.*|[-_. ]?\d+$", "", file.stem.lower())
        by_split[split_named(file.stem)][name + file.suffix.lower()].append(file)
    if len(by_split) > 1:
        by_split.pop(None, None)
    chosen = []
    for sets in by_split.values():
        plain = [shards for name, shards in sets.items() if Path(name).stem in SPLIT_WORDS]
        shards, *others = plain or sets.values()
        if others:
            raise AnasynError(
                f"{files[0].parent} has both {shards[0].name} and {others[0][0].name}. "
                "Name the file to read, or give each set a folder."
            )
        chosen += shards
    return chosen


def _split_folders(folders: list[Path], reading: Reading) -> list[Path]:
    """The folders, if they are splits. `train` beside `car` and `bus` is a class."""
    alike = [entry for entry in folders if split_named(entry.name)]
    nested = [entry for entry in alike if _holds_more_than_pictures(entry, reading)]
    mainly_nested = any(not any(map(is_picture, visible(entry))) for entry in nested)
    if not (_mostly(alike, folders) or mainly_nested):
        return []
    if reading.label_pattern:  # no folder is a class then, so any name with the word will do
        return alike
    if unsure := [entry for entry in alike if entry.name.lower() not in SPLIT_WORDS]:
        if len(folders) == 1:
            return []
        raise AnasynError(
            f"{unsure[0]} could be a split or a class. Call splits train, val and test, or give "
            f"{INNERMOST_FOLDER} to take the innermost folders as the classes."
        )
    if strays := [entry for entry in folders if entry not in alike]:
        raise AnasynError(f"{strays[0]} lies beside {alike[0].name}. Move it inside, or away.")
    return alike


def _check_are_classes(folders: list[Path], reading: Reading) -> None:
    """Refuse folders that each look like a whole data set."""
    without_pictures = [f for f in folders if not any(map(is_picture, visible(f)))]
    if sets := [f.name for f in without_pictures if _holds_data_files(f, reading)]:
        raise AnasynError(f"{folders[0].parent} holds data sets in {first_few(sets)}. Name one.")
    inner = Counter(entry.name for folder in without_pictures for entry in subfolders(folder))
    if len(repeated := [name for name, count in inner.items() if count > 1]) > 1:
        raise AnasynError(
            f"The classes in {folders[0].parent} could be {first_few([f.name for f in folders], 2)}"
            f" ({OUTERMOST_FOLDER}), or {first_few(repeated, 2)} ({INNERMOST_FOLDER}). Choose one."
        )


def _holds_more_than_pictures(folder: Path, reading: Reading) -> bool:
    return bool(subfolders(folder)) or _holds_data_files(folder, reading)


def _holds_data_files(folder: Path, reading: Reading) -> bool:
    return any(
        could_be_data(file, reading)
        if file.suffix.lower() in TABLES
        else file.suffix.lower() in READERS or is_idx(file)
        for file in visible(folder)
        if not is_picture(file) and file.is_file()
    )


def _mostly(some: list[Path], folders: list[Path]) -> bool:
    return 2 * len(some) > len(folders)
