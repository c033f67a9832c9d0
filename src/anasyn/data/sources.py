"""What the readers of data sets share."""

import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anasyn.data.pictures import Picture
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

MOST_BYTES = 4_000_000_000
"""Of an archive, unpacked."""

FAULTS = (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error)
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
LABEL_COLUMNS = ("label", "labels", "class", "classname", "classid", "category", "target", "y")
GROUP_COLUMNS = ("group", "track")


class Listing(NamedTuple):
    """Labelled pictures that have not been read yet: their size is chosen from all of them."""

    images: Sequence[Picture]
    labels: Sequence[Any]
    groups: Sequence[Any] | None = None


Part = Split | Listing
Source = tuple[Part, Part | None]
"""The training split and, if there is one, the test split."""


def split_named(name: str) -> str | None:
    """`train`, `validation` or `test`, if that is one of the words in `name`."""
    words = re.split(r"[^a-z]+", name.lower())
    return next((split for split, names in SPLIT_WORDS.items() if set(names) & set(words)), None)


def roles(splits: Sequence[str | None]) -> tuple[list[int], list[int]]:
    """Which of several parts train, and which test. Validation parts test if nothing else does."""
    tested = "test" if "test" in splits else "validation"
    test = [number for number, split in enumerate(splits) if split == tested]
    train = [number for number in range(len(splits)) if number not in test]
    return (train, test) if train else (test, [])


def find_column(header: Sequence[str], names: Iterable[str]) -> int | None:
    """The first of `names` that `header` has, whatever its case, spaces and underscores."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return next((keys.index(name) for name in names if name in keys), None)


def tidy(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name.strip())


def check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise AnasynError(
            f"it unpacks to {count / 1e9:,.1f} GB, and the limit is {MOST_BYTES / 1e9:g} GB."
        )


@contextmanager
def reading(path: Path, *more: type[Exception]) -> Iterator[None]:
    """Name `path` in whatever goes wrong."""
    faults: tuple[type[Exception], ...] = (*FAULTS, *more)
    try:
        yield
    except AnasynError as error:
        raise AnasynError(f"{path}: {error}") from error
    except faults as error:
        raise AnasynError(f"{path} is truncated or unreadable ({error}).") from error
