"""The images and labels of a torch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from anasyn.data.labels import named
from anasyn.errors import AnasynError

TorchDataset = Dataset[Any]


def unzipped(dataset: Any, *, name_labels: bool = True) -> tuple[list[Any], NDArray[Any]]:
    """Items are (image, label) or have those keys. `dataset.classes`, if any, names the labels."""
    classes, targets = _classes(dataset), _targets(dataset)
    iterable = isinstance(dataset, IterableDataset)
    items = dataset if iterable else (dataset[number] for number in range(len(dataset)))
    try:
        pairs = [(i["image"], i["label"]) if isinstance(i, Mapping) else i[:2] for i in items]
        images, given = (list(column) for column in zip(*pairs, strict=True))
    except (KeyError, TypeError, ValueError) as error:
        raise AnasynError("Without labels, each item must be a pair (image, label).") from error
    labels = np.array([label.tolist() if hasattr(label, "tolist") else label for label in given])
    if classes is None or not name_labels or labels.dtype.kind in "US":
        return images, labels
    if any(getattr(part, "target_transform", None) for part in _parts(dataset)) and (
        targets != labels.ravel().tolist()
    ):
        raise AnasynError(
            "The Dataset's target_transform changes its labels, so its `classes` may no longer "
            "name them. Remove one of the two."
        )
    return images, named(labels, np.array(classes))


def _parts(dataset: Any) -> list[Any]:
    """The Datasets inside any Subsets and ConcatDatasets."""
    if isinstance(dataset, Subset):
        return _parts(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in _parts(inner)]
    return [dataset]


def _classes(dataset: Any) -> list[Any] | None:
    lists = []
    for part in [dataset] if hasattr(dataset, "classes") else _parts(dataset):
        classes = None if getattr(part, "classes", None) is None else list(part.classes)
        positions = getattr(part, "class_to_idx", {})
        if any(positions.get(name, at) != at for at, name in enumerate(classes or ())):
            raise AnasynError("The Dataset's `classes` and `class_to_idx` disagree. Correct one.")
        lists.append(classes)
    if any(classes != lists[0] for classes in lists):
        raise AnasynError(
            "The parts of the ConcatDataset have different `classes`, so one label means different "
            "things in them. Give all parts the same list."
        )
    return lists[0]


def _targets(dataset: Any) -> list[Any]:
    """The labels before any transform, where torchvision's sets keep them. Empty if unknown."""
    if isinstance(dataset, Subset):
        whole = _targets(dataset.dataset)
        return [whole[index] for index in dataset.indices] if whole else []
    if isinstance(dataset, ConcatDataset):
        parts = [_targets(part) for part in dataset.datasets]
        return [target for part in parts for target in part] if all(parts) else []
    return list(np.asarray(getattr(dataset, "targets", []), dtype=object).tolist())
