"""Pictures in folders, labelled by their folder or by their names."""

# ruff: noqa: PTH112, PTH113, PTH118, PTH122, PTH208
# A folder is walked as text: a `Path` for each file takes several times the memory and the time.

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from anasyn.data.pictures import FORMATS
from anasyn.data.sources import Listing, tidy
from anasyn.errors import AnasynError
from anasyn.guard import reads_data_folder

LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
NOTES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml", ".html"}
NOT_PICTURES = NOTES | {".safetensors", ".checkpoint", ".onnx"}
"""Any other file among pictures must be one, so that none is skipped for its ending."""


def visible(folder: Path) -> list[Path]:
    return [folder / name for name in _visible_names(folder)]


def _visible_names(folder: Path) -> list[str]:
    """In order, without what file browsers leave behind."""
    try:
        names = sorted(os.listdir(folder), key=tidy)
    except OSError as error:
        raise AnasynError(f"Cannot list {folder}: {error.strerror}.") from error
    return [name for name in names if not name.startswith(".") and name.lower() not in LITTER]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible(folder) if entry.is_dir()]


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in FORMATS


def files_in(folder: Path) -> Iterator[Path]:
    return map(Path, walk(folder))


def walk(folder: Path, visited: dict[Path, Path] | None = None) -> Iterator[str]:
    """The files at any depth, through links. `visited` gains each folder, under its real path."""
    visited = {} if visited is None else visited
    if (first := visited.setdefault(folder.resolve(), folder)) is not folder:
        raise AnasynError(f"{folder} and {first} are one folder, through a link. Remove the link.")
    prefix = os.path.join(folder, "") if folder.parts else ""
    for name in _visible_names(folder):
        if os.path.isdir(path := prefix + name):
            yield from walk(Path(path), visited)
        else:
            yield path


def is_note(file: str) -> bool:
    """Whether a file among pictures is to be passed over. Any other must be a plain file."""
    if os.path.splitext(file)[1].lower() in NOT_PICTURES:
        return True
    if not os.path.isfile(file):
        raise AnasynError(f"{file} is a pipe, a device or a broken link, not an image. Remove it.")
    return False


def pictures_in(folder: Path, visited: dict[Path, Path] | None = None) -> list[Path]:
    return [Path(file) for file in walk(folder, visited) if not is_note(file)]


def read_class_folders(folder: Path, *, may_be_empty: bool = False) -> Listing:
    """With `may_be_empty`, as in a test split, a class need not have any images."""
    if stray := next((p for p in visible(folder) if is_picture(p) and not p.is_dir()), None):
        raise AnasynError(
            f"{stray} has no class. Move it into a folder named after its class, or take labels "
            "from the files' names with --label-pattern."
        )
    classes = subfolders(folder)
    if twins := [name for name, n in Counter(tidy(c.name) for c in classes).items() if n > 1]:
        raise AnasynError(
            f"{folder} has two folders that read as {twins[0]!r}. Join or rename them."
        )
    images, labels, visited = [], [], {folder.resolve(): folder}
    for entry in classes:
        found = pictures_in(entry, visited)
        if not (found or may_be_empty):
            raise AnasynError(f"{entry} has no images. Add some, or remove the folder.")
        images += found
        labels += [tidy(entry.name)] * len(found)
    if not images:
        raise AnasynError(f"{folder} has no images. Give each class a folder of its own in it.")
    for reached in list(visited.values())[1:]:
        reads_data_folder(reached)
    return Listing(images, labels)


def read_named_files(folder: Path, pattern: str) -> Listing:
    """A label is what `pattern` captures in a file's name or, if it has a slash, in its path."""
    try:
        expression = re.compile(tidy(pattern))
    except re.error as error:
        raise AnasynError(f"--label-pattern is not a regular expression ({error}).") from None
    if expression.groups > 1 and "label" not in expression.groupindex:
        raise AnasynError(
            "--label-pattern has several groups. Write the label's as (?P<label>...)."
        )
    images, labels = pictures_in(folder), []
    for image in images:
        name = tidy(image.relative_to(folder).as_posix() if "/" in pattern else image.name)
        match = expression.search(name) or expression.search(name.removesuffix(image.suffix))
        label = match and match[expression.groupindex.get("label", expression.groups)]
        if not label:
            raise AnasynError(f"--label-pattern finds no label in {name}, in {image.parent}.")
        labels.append(tidy(label))
    if not images:
        raise AnasynError(f"{folder} has no images.")
    return Listing(images, labels)
