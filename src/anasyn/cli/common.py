"""What the commands share. Each imports the rest when it runs, so that `--help` answers at once."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import anasyn
from anasyn.cli.settings import flags, given
from anasyn.configs import SEARCH_SETTINGS
from anasyn.errors import AnasynError

if TYPE_CHECKING:
    from anasyn.data.datasets import Dataset

    TrainFlags = Any
    SearchFlags = Any
else:
    TrainFlags = flags("Settings (the defaults depend on the method and the data)")
    SearchFlags = flags("Search (the defaults are the model's own)", SEARCH_SETTINGS)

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


def load_data(source: str, size: str | None, grey: bool | None) -> "Dataset":
    from anasyn.progress import notify

    if size and not re.fullmatch(r"\d+(x\d+)?", size.lower()):
        raise AnasynError(f"--size must be a number or HEIGHTxWIDTH, not {size}.")
    sides: Any = size and tuple(map(int, size.lower().split("x")))
    data = anasyn.load_data(
        source, size=sides[0] if sides and len(sides) == 1 else sides, grey=grey
    )
    if data.held_out:
        whole = ", with each group on one side" * (data.train.groups is not None)
        notify(f"{source} has no test split, so {len(data.test):,} images are held out{whole}.")
    return data


def load_model(source: str, device: str, search: object | None = None) -> "anasyn.Classifier":
    model = anasyn.load(source, device=device)
    return model.with_search(**given(search)) if given(search) else model


def check_output(out: Path, *inputs: str | Path) -> None:
    """Fail before the work, and not after it."""
    from anasyn.files import check_writable

    check_writable(out)
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
        raise AnasynError(f"--out {out} would overwrite an input. Choose another path.")


def stem_of(data: str) -> str:
    return Path(data).resolve().stem


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))
