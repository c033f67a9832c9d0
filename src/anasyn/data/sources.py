"""What the readers of data sets share."""

import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from anasyn.data.pictures import Picture
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.guard import reads

FAULTS = (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
COLUMN_NAMES = {
    "label": ("label", "labels", "class", "category", "target"),
    "file": ("file", "filename", "path", "filepath", "imagepath", "imagename", "image", "img"),
    "group": ("group", "track"),
    "split": ("split",),
}


class Listing(NamedTuple):
    """Labelled pictures that have not been read yet: their size is chosen from all of them."""

    images: Sequence[Picture]
    labels: Sequence[Any]
    groups: Sequence[Any] | None = None


Part = Split | Listing
Parts = list[tuple[str | None, Part]]
"""Each with its split (`train`, `validation` or `test`), if it has one."""


@dataclass
class Reading:
    """One source being read: what the user said of it, and what the readers have to report."""

    label_column: str | None = None
    file_column: str | None = None
    label_pattern: str | None = None

    layout: str = ""
    notes: list[str] = field(default_factory=list)
    """A sentence for whatever was passed over, merged or changed."""
    files: set[Path] = field(default_factory=set)
    """The tables and arrays that were read. Pictures are in the listings."""
    unpacked: tuple[str, str] | None = None
    """Of a zip file: the temporary folder that holds its contents, and its own name."""
    classes_listed: bool = False
    """True if the source lists its class names, which then cannot be slips of the pen."""

    def pass_over(self, noun: str, names: Sequence[object]) -> None:
        if names:
            self.notes.append(f"Passed over {counted(len(names), noun)}: {first_few(names)}.")

    @contextmanager
    def opening(self, path: Path, *more: type[Exception]) -> Iterator[None]:
        """Record that `path` is read, and name it in whatever goes wrong."""
        self.files.add(reads(path))
        faults: tuple[type[Exception], ...] = (*FAULTS, *more)
        try:
            yield
        except AnasynError as error:
            raise AnasynError(f"{path}: {error}") from error
        except faults as error:
            raise AnasynError(f"{path} is truncated or unreadable ({error}).") from error

    def column(self, header: Sequence[str], role: str) -> int | None:
        """The column that the user named for a role, or that has the role's name or an alias."""
        found = self.columns(header, role)
        if len(found) > 1:
            flag = f"Choose with --{role}-column" if role in ("label", "file") else "Remove one"
            names = " and ".join(header[column] for column in found[:2])
            raise AnasynError(f"both {names} could be the {role} column. {flag}.")
        if not found and (named := self._named(role)):
            raise AnasynError(f"it has no column {named}, but {first_few(header, 10)}.")
        return found[0] if found else None

    def columns(self, header: Sequence[str], role: str) -> list[int]:
        """All candidates, whatever their case, spaces and underscores."""
        named, keys = self._named(role), [column_key(cell) for cell in header]
        if named in header:
            return [column for column, cell in enumerate(header) if cell == named]
        wanted = (column_key(named),) if named else (role,) if role in keys else COLUMN_NAMES[role]
        return [column for column, key in enumerate(keys) if key in wanted]

    def _named(self, role: str) -> str | None:
        return {"label": self.label_column, "file": self.file_column}.get(role)


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", tidy(name).casefold())


def split_named(name: str) -> str | None:
    """`train`, `validation` or `test`, if the words of `name` mention just one of them."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def tidy(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(names: Sequence[object], count: int = 5) -> str:
    more = f" and {len(names) - count:,} more" * (len(names) > count)
    return ", ".join(map(str, names[:count])) + more
