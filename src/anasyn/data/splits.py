"""Labelled images, and a fair way to hold some of them out."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.data.copies import checksums, link_copies
from anasyn.data.images import Images, Shape, as_tensor, file_names, to_unit
from anasyn.data.labels import Labels, as_labels
from anasyn.seeds import seed_for
from anasyn.tensors import digest

TEST_SHARE = 0.25
MIXED_SHARE = 0.1
"""Groups span classes, as writers do, if more images than this are not of their group's class."""

Origin = Literal["published", "test split", "held out"]
"""How test images came to be that: by a named set's authors, by the user, or by `hold_out`."""


@dataclass(frozen=True)
class Split:
    """Checked images (NCHW; uint8, or floats in [0, 1]) and their labels."""

    images: Tensor
    labels: NDArray[Any]
    groups: NDArray[Any] | None = None
    """Images with one value here, such as the frames of one video, are never split."""
    files: NDArray[Any] | None = None
    """Each image's file name, if they came from files."""

    @classmethod
    def of(
        cls,
        images: Images,
        labels: Labels,
        shape: Shape | None = None,
        groups: Labels | None = None,
    ) -> Self:
        tensor = as_tensor(images, shape).cpu()
        labels = as_labels(labels, len(tensor))
        groups = None if groups is None else as_labels(groups, len(tensor))
        return cls(tensor, labels, groups, file_names(images))

    @property
    def shape(self) -> Shape:
        return Shape(*self.images.shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> "Split":
        rows, optional = indices.numpy(), (self.groups, self.files)
        groups, files = (None if column is None else column[rows] for column in optional)
        return Split(self.images[indices], self.labels[rows], groups, files)

    def joined(self, other: "Split") -> "Split":
        """Where only one of the two has groups, each image of the other is a group of its own."""
        if len(other) == 0:
            return self
        parts, groups, files = (self, other), None, None
        if self.groups is not None or other.groups is not None:
            lone = np.array([f"without a group: {n}" for n in range(max(map(len, parts)))])
            names = [lone[: len(p)] if p.groups is None else p.groups.astype(str) for p in parts]
            groups = np.concatenate(names)
        if self.files is not None and other.files is not None:
            files = np.concatenate([self.files, other.files])
        alike = self.images.dtype == other.images.dtype
        images = torch.cat([part.images if alike else to_unit(part.images) for part in parts])
        return Split(images, np.concatenate([self.labels, other.labels]), groups, files)

    def digest(self) -> str:
        """A checksum of the images, the labels and their order."""
        groups = None if self.groups is None else self.groups.tolist()
        return digest([self.images], (self.shape, self.labels.tolist(), groups))

    def units(self, *links: NDArray[np.int64]) -> NDArray[Any]:
        """For each image, a number shared by all that a group or `links` (2, n) join to it."""
        from scipy.sparse import coo_array, csgraph

        groups = np.arange(len(self)) if self.groups is None else self.groups
        ends = np.hstack([link_equal(groups), *links])
        graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(self), len(self)))
        return np.asarray(csgraph.connected_components(graph, directed=False)[1])

    def hold_out(
        self, share: float, seed: int, *, keys: Tensor | None = None, progress: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Indices (kept, held out), with `share` of each class held out.

        Copies of an image stay on one side, and so does a group. Each such unit draws a lot from
        its group's name, or else from `keys` (by default, checksums of the pixels), and a class's
        lowest lots are held out. So new images move old ones only at the edge of the share.
        """
        if len(self) == 0:
            return torch.arange(0), torch.arange(0)
        units, order = self._draw_lots(seed, keys, progress)
        sizes = np.bincount(units)

        def lowest_lots(queue: NDArray[Any]) -> NDArray[Any]:
            count = (sizes[queue].cumsum() <= round(share * sizes[queue].sum())).sum()
            return queue[: min(max(1, count), len(queue) - 1)]

        return self.hold_out_units(units, order, lowest_lots)

    def folds(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """Up to `count` splits as by `hold_out`, of which no two hold out the same image."""
        units, order = self._draw_lots(seed, None, False)
        picks = (operator.itemgetter(slice(first, None, count)) for first in range(count))
        splits = (self.hold_out_units(units, order, pick) for pick in picks)
        return [(kept, held) for kept, held in splits if len(held)]

    def _draw_lots(
        self, seed: int, keys: Tensor | None, progress: bool
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each image's unit; and one image of each unit, the lowest lot first."""
        units = self.units(link_copies(self.images, progress=progress))
        if self.groups is not None:
            names = self.groups
        else:
            names = (checksums(self.images) if keys is None else keys).numpy()
        by_name = names.argsort(kind="stable")
        members = by_name[np.unique(units[by_name], return_index=True)[1]]  # one of each unit
        lots = [seed_for(seed, "hold out", str(name)) for name in names[members].tolist()]
        return units, members[np.argsort(lots, kind="stable")]

    def hold_out_units(
        self, units: NDArray[Any], order: NDArray[Any], pick: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> tuple[Tensor, Tensor]:
        """Hold out what `pick` takes from each class's units, which it is given in `order`.

        `order` has one image of each unit. Every class keeps at least one image.
        """
        _, classes = np.unique(self.labels, return_inverse=True)
        first = np.unique(units, return_index=True)[1]
        mixed = self.groups is not None and (classes != classes[first[units]]).mean() > MIXED_SHARE
        strata = classes[order] * (not mixed)
        queues = np.split(units[order[strata.argsort(kind="stable")]], np.bincount(strata).cumsum())
        held = np.zeros(len(first), dtype=bool)
        held[np.concatenate([pick(queue) for queue in queues])] = True
        held[units[~np.isin(classes, classes[~held[units]])]] = False
        return indices_of(~held[units]), indices_of(held[units])


def link_equal(keys: NDArray[Any]) -> NDArray[np.int64]:
    """(2, keys): each position, with the first that has the same key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(keys)), first[inverse]])


def indices_of(chosen: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.flatnonzero(chosen))
