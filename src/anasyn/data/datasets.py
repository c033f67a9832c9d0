"""A name, a path or a torch Dataset becomes a training split and a test split."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.data
from PIL import Image
from torch.utils.weak import WeakIdKeyDictionary

from anasyn.data.copies import checksums
from anasyn.data.frames import resized
from anasyn.data.images import (
    DEFAULT_SIZE,
    MAX_SIDE,
    Images,
    Shape,
    Size,
    choose_shape,
    file_names,
    read_all,
    stored_shape,
    to_unit,
)
from anasyn.data.labels import Labels, check_spelling
from anasyn.data.layouts import opened_path
from anasyn.data.named import NAMES, is_published, read_named
from anasyn.data.sources import Listing, Part, Parts, Reading, counted, first_few
from anasyn.data.splits import TEST_SHARE, Origin, Split
from anasyn.data.torch_datasets import TorchDataset, unzipped
from anasyn.errors import AnasynError
from anasyn.files import PathLike
from anasyn.progress import notify

THUMBNAIL = Shape(1, 16, 16)
"""A picture draws its lot at this size, so that a model's size does not change the test split."""

_origins = WeakIdKeyDictionary()


class Dataset(NamedTuple):
    train: Split
    test: Split
    held_out: bool
    """True if the source has no test split, so that a fixed quarter of it was held out."""


def load_data(
    source: PathLike | TorchDataset,
    *,
    size: Size | None = None,
    grey: bool | None = None,
    label_column: str | None = None,
    file_column: str | None = None,
    label_pattern: str | None = None,
) -> Dataset:
    """Load a named set, a folder, a file, or a torch Dataset of (image, label) pairs.

    A name wins over a path: write `./mnist` for a folder of that name. Whatever is passed over or
    changed is named on stderr.

    Args:
        source: docs/your-data.md lists the layouts.
        size: The longer side, or (height, width). By default, large or mixed pictures get 32.
        grey: By default, images are grey if they look it.
        label_column: The column of a table that holds the labels.
        file_column: The column of a table that holds the images, or their files' names.
        label_pattern: A regular expression whose group is the label in a file's name.
    """
    reading = Reading(label_column, file_column, label_pattern)
    data = read_data(source, reading, size, grey)
    notify(*dict.fromkeys(reading.notes))
    return data


def read_data(
    source: PathLike | TorchDataset,
    reading: Reading,
    size: Size | None,
    grey: bool | None,
    *,
    hold_out: bool = True,
) -> Dataset:
    """Without `hold_out`, a source that has no test split gets an empty one."""
    with _opened(source, reading) as (first, second, origin):
        shape = _shape_for(first, size, grey)
        if isinstance(first, Split) and isinstance(second, Split) and second.shape != first.shape:
            raise AnasynError(
                f"{source} has {first.shape} training images, but {second.shape} test images."
            )
        train = _prepared(first, shape, reading)
        if second is None and not hold_out:
            test = train[torch.arange(0)]
        elif second is None:
            keys = None if train.groups is not None or not len(train) else _lot_keys(first)
            kept, held = train.hold_out(TEST_SHARE, seed=0, keys=keys, progress=True)
            train, test = train[kept], train[held]
        else:
            test = _prepared(second, shape, reading)
    with_origin(test.images, origin)
    return Dataset(train, test, held_out=second is None)


def read_test_images(source: PathLike, reading: Reading, shape: Shape) -> tuple[Split, Origin]:
    """The test split at a model's shape. With the origin `held out`, it is all the images."""
    with _opened(source, reading) as (train, test, origin):
        return _prepared(train if test is None else test, shape, reading), origin


def with_origin(images: torch.Tensor, origin: Origin) -> torch.Tensor:
    """Record how this tensor became a test split: users hand `evaluate` nothing but the tensor."""
    _origins[images] = origin
    return images


def origin_of(images: object) -> Origin | None:
    """How these became test images, if they are the very tensor that `load_data` returned."""
    origin: Origin | None = _origins.get(images) if isinstance(images, torch.Tensor) else None
    return origin


def labelled(
    images: Images | TorchDataset,
    labels: Labels | None,
    shape: Shape | None = None,
    groups: Labels | None = None,
    *,
    as_stored: bool = False,
) -> Split:
    """What `fit` and `evaluate` take: images with their labels, or a Dataset that has both.

    With `as_stored`, as for someone else's model, pictures keep their size and their channels, and
    a Dataset's labels stay positions.
    """
    if labels is None:
        if (
            isinstance(images, str | Path)
            or not hasattr(images, "__getitem__")
            or hasattr(images, "dtype")
        ):
            raise AnasynError("Give a label for each image, or open a folder with load_data.")
        images, labels = unzipped(images, name_labels=not as_stored)
    elif isinstance(images, torch.utils.data.Dataset):
        raise AnasynError("A torch Dataset brings its own labels. Name the method with method=.")
    return Split.of(images, labels, stored_shape(images) if as_stored else shape, groups)


@contextmanager
def _opened(
    source: PathLike | TorchDataset, reading: Reading
) -> Iterator[tuple[Part, Part | None, Origin]]:
    """The training part, any test part, and what the test images' origin is or will be."""
    if isinstance(source, torch.utils.data.Dataset):
        images, labels = unzipped(source)
        pictures = isinstance(images[0], Image.Image | str | Path)
        _check_options(reading)
        part = Listing(images, labels.tolist()) if pictures else Split.of(images, labels)
        yield part, None, "held out"
    elif isinstance(source, str) and source in NAMES:
        _check_options(reading)
        train, test = _sides(read_named(source, reading), Path(source), reading)
        yield train, test, "held out" if test is None else "published"
    elif not (path := Path(source)).exists():
        raise AnasynError(f"{source} does not exist, and is not one of {', '.join(NAMES)}.")
    else:
        with opened_path(path, reading) as parts:
            _check_options(reading)
            if not reading.classes_listed:
                check_spelling([label for _, part in parts for label in set(part.labels)], path)
            train, test = _sides(parts, path, reading)
            given: Origin = "published" if is_published(reading.files) else "test split"
            yield train, test, "held out" if test is None else given


def _check_options(reading: Reading) -> None:
    is_table = reading.layout.startswith(("a table", "parquet"))
    if (reading.label_column or reading.file_column) and not is_table:
        raise AnasynError("--label-column and --file-column are for a CSV or parquet file.")
    if reading.label_pattern and not reading.layout.endswith("names"):
        raise AnasynError("--label-pattern is for a folder or a zip file of pictures.")


def _sides(parts: Parts, path: Path, reading: Reading) -> tuple[Part, Part | None]:
    """Validation images are the test split if there is no other, and else train."""
    if not parts:
        raise AnasynError(f"{path} has no labelled images: its rows all have the label -1.")
    splits = {split for split, _ in parts}
    tested = "test" if "test" in splits else "validation"
    train = [part for split, part in parts if split != tested]
    test = [part for split, part in parts if split == tested]
    if not train:
        return _joined(test, path), None
    if validation := [part for split, part in parts if split == "validation"]:
        own = {str(y) for split, part in parts if split in ("train", None) for y in part.labels}
        labels = [str(label) for part in validation for label in part.labels]
        if own and (strange := sorted(set(labels) - own)):
            raise AnasynError(
                f"The validation split of {path} has classes that training lacks: "
                f"{first_few(strange)}. Sort its images into the same classes, or move it away."
            )
        use = "as the test split" if tested == "validation" else "for training too"
        reading.notes.append(f"Took {counted(len(labels), 'validation image')} {use}.")
    return _joined(train, path), _joined(test, path) if test else None


def _joined(parts: list[Part], path: Path) -> Part:
    if len(parts) == 1:
        return parts[0]
    labels = np.concatenate([part.labels for part in parts])
    linked = [part.groups for part in parts if part.groups is not None]
    if 0 < len(linked) < len(parts):
        raise AnasynError(f"In {path}, only some of the training images have groups.")
    groups = np.concatenate(linked) if linked else None
    if all(isinstance(part, Listing) for part in parts):
        pictures = [image for part in parts if isinstance(part, Listing) for image in part.images]
        return Listing(pictures, labels.tolist(), None if groups is None else groups.tolist())
    arrays = [part for part in parts if isinstance(part, Split)]
    if len(arrays) < len(parts) or len({part.shape for part in arrays}) > 1:
        raise AnasynError(f"{path} holds images of different kinds or sizes.")
    mixed = len({part.images.dtype for part in arrays}) > 1
    images = torch.cat([to_unit(part.images) if mixed else part.images for part in arrays])
    return Split(images, labels, groups)


def _shape_for(part: Part, size: Size | None, grey: bool | None) -> Shape:
    if isinstance(part, Listing):
        return choose_shape(part.images, size, grey)
    shape = part.shape.resized(size or (DEFAULT_SIZE if max(part.shape) > MAX_SIDE else None))
    return shape if grey is None else shape._replace(channels=1 if grey else 3)


def _prepared(part: Part, shape: Shape, reading: Reading) -> Split:
    if isinstance(part, Split):
        return replace(part, images=resized(part.images, shape))
    images = read_all(part.images, shape, progress=True)
    files = file_names(part.images)
    if files is not None and reading.unpacked:
        files[:] = [name.replace(*reading.unpacked, 1) for name in files]
    return replace(Split.of(images, part.labels, shape, part.groups), files=files)


def _lot_keys(part: Part) -> torch.Tensor:
    if isinstance(part, Split):
        return checksums(part.images)
    return checksums(read_all(part.images, THUMBNAIL, progress=True))
