"""What the commands share. Each imports the rest when it runs, so that `--help` answers at once."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

import anasyn
from anasyn.cli.settings import flags, given
from anasyn.configs import SEARCH_SETTINGS
from anasyn.errors import AnasynError
from anasyn.guard import guarding

if TYPE_CHECKING:
    from anasyn.data.datasets import Dataset
    from anasyn.data.sources import Reading

    TrainFlags = Any
    SearchFlags = Any
else:
    TrainFlags = flags()
    SearchFlags = flags(SEARCH_SETTINGS)

Switch = Annotated[bool, Parameter(negative=())]
Several = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=True)]
Json = Annotated[bool, Parameter(negative=(), help="Print one JSON document.")]
Invert = Annotated[bool, Parameter(negative=(), help="Swap light and dark in the images first.")]
Device = Annotated[str, Parameter(help="cpu, cuda, cuda:1 and so on.")]
NoSeed = Annotated[int, Parameter(help="Nothing here is random, so every seed gives one answer.")]
Model = Annotated[str, Parameter(help="A model file, or a shipped model such as mnist-eabs.")]
Data = Annotated[
    str,
    Parameter(
        help="A folder with a folder for each class; a csv, parquet, npz, mat or zip file; "
        "a folder of idx files; or digits, mnist, fashion-mnist, svhn or cifar10."
    ),
]
Size = Annotated[
    str | None,
    Parameter(
        help="Resize to this longer side, or to HEIGHTxWIDTH. By default, pictures of one size up "
        "to 64 keep it, and others get 32."
    ),
]
Grey = Annotated[
    bool | None,
    Parameter(name=("--grey", "--gray"), negative="--colour", help="By default, as they look."),
]


@Parameter(name="*", group=Group("Where the labels are", sort_key=(1,)))
@dataclass(frozen=True, kw_only=True)
class Labelling:
    label_column: str | None = None
    """The column of a CSV or parquet file that holds the labels."""
    file_column: str | None = None
    """The column that holds the images, or their files' names."""
    label_pattern: str | None = None
    """A regular expression whose group is the label in a file's name: '(.+)_' for dog_12.jpg.
    With a slash, it is matched against the file's path."""


def start_reading(labelling: Labelling | None) -> "Reading":
    from anasyn.data.sources import Reading

    return Reading(**asdict(labelling or Labelling()))


def load_data(
    source: str,
    labelling: Labelling | None,
    size: str | None,
    grey: bool | None,
    *,
    hold_out: bool = True,
) -> tuple["Dataset", list[str]]:
    """The data, and lines that say what was read. Print them once nothing is left to refuse."""
    from anasyn.data.datasets import read_data
    from anasyn.report.summaries import describe_data

    if size and not re.fullmatch(r"\d+(x\d+)?", size.lower()):
        raise AnasynError(f"--size must be a number or HEIGHTxWIDTH, not {size}.")
    sides: Any = size and tuple(map(int, size.lower().split("x")))
    reading = start_reading(labelling)
    sides = sides[0] if sides and len(sides) == 1 else sides
    data = read_data(source, reading, sides, grey, hold_out=hold_out)
    return data, describe_data(source, reading, data)


def load_model(source: str, device: str, search: object | None = None) -> "anasyn.Classifier":
    model = anasyn.load(source, device=device)
    return model.with_search(**given(search)) if given(search) else model


@contextmanager
def writing(out: Path | None, *, is_model: bool = False) -> Iterator[None]:
    """For a command that ends by writing this file: fail before the work, and not after it."""
    from anasyn.files import check_writable

    if out:
        check_writable(out)
    with guarding(out, is_model=is_model):
        yield


def stem_of(data: str) -> str:
    return Path(os.path.realpath(data)).stem


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))
