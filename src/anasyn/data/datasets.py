"""A name or a path becomes a training split and a test split."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anasyn.data.readers import read_idx_folder, read_npz
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import PathLike

TEST_SHARE = 0.25

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_SHA256 = {
    "t10k-images-idx3-ubyte.gz": (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
    ),
    "train-images-idx3-ubyte.gz": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
}


class Dataset(NamedTuple):
    train: Split
    test: Split
    held_out: bool
    """True if the source has no test split, so that a fixed quarter of it was held out."""


def load_data(source: PathLike) -> Dataset:
    """Load `digits`, `mnist`, a folder of idx files or an npz file.

    A name wins over a path: write `./mnist` for a folder of that name.
    """
    train, test = _read(source)
    if test is not None:
        if test.shape != train.shape:
            raise AnasynError(
                f"{source} has {train.shape} training images, but {test.shape} test images."
            )
        return Dataset(train, test, held_out=False)
    kept, held = train.hold_out(TEST_SHARE, seed=0)
    return Dataset(train[kept], train[held], held_out=True)


def _read(source: PathLike) -> tuple[Split, Split | None]:
    named = {"digits": _digits, "mnist": _mnist}
    if isinstance(source, str) and source in named:
        return named[source]()
    path = Path(source)
    if not path.exists():
        raise AnasynError(f"{source} does not exist, and is not one of {', '.join(named)}.")
    if path.is_dir():
        return read_idx_folder(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    raise AnasynError(f"{source} is neither an .npz file nor a folder of idx files.")


def _digits() -> tuple[Split, None]:
    from sklearn.datasets import load_digits  # a second's import, which other data need not pay

    digits = load_digits()
    return Split.of((digits.images / 16).astype(np.float32), digits.target), None


def _mnist() -> tuple[Split, Split | None]:
    import pooch

    folder = Path(os.environ.get("ANASYN_DATA") or pooch.os_cache("anasyn")).expanduser() / "mnist"
    for name, checksum in MNIST_SHA256.items():
        try:
            pooch.retrieve(MNIST_URL + name, checksum, name, folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise AnasynError(
                f"Cannot download {MNIST_URL}{name} ({cause}). Put a copy in {folder}, "
                "or set ANASYN_DATA to a folder that has mnist/ in it."
            ) from error
    return read_idx_folder(folder)
