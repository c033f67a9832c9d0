"""A name, a path or a torch Dataset becomes a training split and a test split."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data
from PIL import Image

from anasyn.data.arrays import named
from anasyn.data.images import (
    DEFAULT_SIZE,
    LONGEST_SIDE,
    Images,
    Shape,
    Size,
    choose_shape,
    read_all,
    to_unit,
)
from anasyn.data.labels import Labels
from anasyn.data.layouts import read_path
from anasyn.data.named import NAMES, read_named
from anasyn.data.sources import Listing, Part, Source, check_bytes, reading
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import PathLike

TEST_SHARE = 0.25

TorchDataset = torch.utils.data.Dataset[Any]


class Dataset(NamedTuple):
    train: Split
    test: Split
    held_out: bool
    """True if the source has no test split, so that a fixed quarter of it was held out."""


def load_data(
    source: PathLike | TorchDataset, *, size: Size | None = None, grey: bool | None = None
) -> Dataset:
    """Load a named set, a folder, a file, or a torch Dataset of (image, label) pairs.

    A name wins over a path: write `./mnist` for a folder of that name.

    Args:
        source: docs/your-data.md lists the layouts.
        size: The longer side, or (height, width). By default, large or mixed pictures get 32.
        grey: By default, images are grey if they look it.
    """
    with _opened(source) as (first, second):
        shape = _shape_for(first, size, grey)
        if isinstance(first, Split) and isinstance(second, Split) and second.shape != first.shape:
            raise AnasynError(
                f"{source} has {first.shape} training images, but {second.shape} test images."
            )
        train = _prepared(first, shape)
        if second is not None:
            return Dataset(train, _prepared(second, shape), held_out=False)
    kept, held = train.hold_out(TEST_SHARE, seed=0)
    return Dataset(train[kept], train[held], held_out=True)


def load_test_images(source: PathLike, shape: Shape) -> tuple[Split, bool]:
    """The test split at a model's shape, and True; or else all the images, and False."""
    with _opened(source) as (train, test):
        return _prepared(train if test is None else test, shape), test is not None


def labelled(
    images: Images | TorchDataset,
    labels: Labels | None,
    shape: Shape | None = None,
    groups: Labels | None = None,
) -> Split:
    """What `fit` and `evaluate` take: images with their labels, or a Dataset that has both."""
    if labels is None:
        if (
            isinstance(images, str | Path)
            or not hasattr(images, "__getitem__")
            or hasattr(images, "dtype")
        ):
            raise AnasynError("Give a label for each image, or open a folder with load_data.")
        return Split.of(*_unzipped(images), shape, groups)
    if isinstance(images, torch.utils.data.Dataset):
        raise AnasynError("A torch Dataset brings its own labels. Name the method with method=.")
    return Split.of(images, labels, shape, groups)


def _unzipped(dataset: Any) -> tuple[Any, Any]:
    """Items are (image, label) or have those keys. `dataset.classes`, if any, names the labels."""
    iterable = isinstance(dataset, torch.utils.data.IterableDataset)
    items = dataset if iterable else (dataset[number] for number in range(len(dataset)))
    try:
        pairs = [(i["image"], i["label"]) if isinstance(i, Mapping) else i[:2] for i in items]
        images, labels = (list(column) for column in zip(*pairs, strict=True))
    except (KeyError, TypeError, ValueError) as error:
        raise AnasynError("Without labels, each item must be a pair (image, label).") from error
    values = np.array([label.tolist() if hasattr(label, "tolist") else label for label in labels])
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return images, named(values, None if classes is None else np.array(classes))


@contextmanager
def _opened(source: PathLike | TorchDataset) -> Iterator[Source]:
    """A zip file's pictures exist only inside this block."""
    if isinstance(source, torch.utils.data.Dataset):
        images, labels = _unzipped(source)
        pictures = isinstance(images[0], Image.Image | str | Path)
        yield (Listing(images, labels) if pictures else Split.of(images, labels)), None
    elif isinstance(source, str) and source in NAMES:
        yield read_named(source)
    elif not (path := Path(source)).exists():
        raise AnasynError(f"{source} does not exist, and is not one of {', '.join(NAMES)}.")
    elif path.suffix.lower() == ".zip" and path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            with reading(path, RuntimeError), zipfile.ZipFile(path) as archive:
                check_bytes(sum(entry.file_size for entry in archive.infolist()))
                archive.extractall(folder)
            try:
                yield read_path(Path(folder))
            except AnasynError as error:
                raise AnasynError(str(error).replace(folder, str(path))) from error
    else:
        yield read_path(path)


def _shape_for(part: Part, size: Size | None, grey: bool | None) -> Shape:
    if isinstance(part, Listing):
        return choose_shape(part.images, size, grey)
    shape = part.shape.resized(size or (DEFAULT_SIZE if max(part.shape) > LONGEST_SIDE else None))
    return shape if grey is None else shape._replace(channels=1 if grey else 3)


def _prepared(part: Part, shape: Shape) -> Split:
    """An array is resized as a file with the same pixels would be."""
    if isinstance(part, Listing):
        return Split.of(part.images, part.labels, shape, part.groups)
    if part.shape == shape or len(part) == 0:
        return part
    resized = []
    for some in part.images.split(256):
        levels = (255 * to_unit(some)).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
        resized.append(read_all([Image.fromarray(image) for image in levels], shape))
    return Split(torch.cat(resized), part.labels, part.groups)
