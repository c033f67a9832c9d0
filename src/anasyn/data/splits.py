"""Labelled images, and a fair way to hold some of them out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.data.images import Images, Shape, as_tensor, to_unit
from anasyn.data.labels import Labels, as_labels
from anasyn.seeds import stream
from anasyn.tensors import digest


@dataclass(frozen=True)
class Split:
    """Checked images (NCHW; uint8, or floats in [0, 1]) and their labels."""

    images: Tensor
    labels: NDArray[Any]
    groups: NDArray[Any] | None = None
    """Images with one value here, such as the frames of one video, are never split."""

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
        return cls(tensor, labels, None if groups is None else as_labels(groups, len(tensor)))

    @property
    def shape(self) -> Shape:
        return Shape(*self.images.shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> "Split":
        groups = None if self.groups is None else self.groups[indices.numpy()]
        return Split(self.images[indices], self.labels[indices.numpy()], groups)

    def digest(self) -> str:
        """A fingerprint of the images, the labels and their order."""
        groups = None if self.groups is None else self.groups.tolist()
        return digest([self.images], (self.shape, self.labels.tolist(), groups))

    def fingerprints(self) -> Tensor:
        """An int64 for each image: the same for equal 8-bit pixels, and hardly ever otherwise."""
        factors = torch.randint(
            -(2**63), 2**63 - 1, (self.shape.pixels,), generator=stream("print")
        )
        batches = self.images.split(max(1, 500_000 // self.shape.pixels))
        levels = ((255 * to_unit(batch)).round().long().flatten(1) for batch in batches)
        return torch.cat([(some * factors).sum(1) for some in levels])  # the sums wrap around

    def units(self) -> NDArray[Any]:
        """For each image, a number shared by all that are linked to it as copies or by a group."""
        keys = [self.fingerprints().numpy(), *([] if self.groups is None else [self.groups])]
        firsts = []
        for key in keys:
            _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
            firsts.append(first[inverse])
        if len(firsts) == 1:
            return firsts[0]
        from scipy.sparse import coo_array, csgraph

        ends = np.tile(np.arange(len(self)), 2), np.concatenate(firsts)
        links = coo_array((np.ones(2 * len(self)), ends), shape=(len(self), len(self)))
        return np.asarray(csgraph.connected_components(links, directed=False)[1])

    def hold_out(self, share: float, seed: int) -> tuple[Tensor, Tensor]:
        """Indices (kept, held out), with `share` of each class held out.

        Copies of an image stay on one side, and so does a group. Every class keeps at least one
        image, and gives one if it has two that are not linked.
        """
        _, first, unit = np.unique(self.units(), return_index=True, return_inverse=True)
        _, classes = np.unique(self.labels, return_inverse=True)
        order = np.sort(first)[
            torch.randperm(len(first), generator=stream(seed, "hold out")).numpy()
        ]
        # Groups that span classes, such as writers, all draw lots together.
        spanning = self.groups is not None and (classes != classes[first[unit]]).mean() > 0.1
        strata = classes[order] * (not spanning)
        held = np.zeros(len(first), dtype=bool)
        for members in np.split(order[strata.argsort(kind="stable")], np.bincount(strata).cumsum()):
            held[unit[members[1:][: max(1, round(share * len(members)))]]] = True
        held[unit[~np.isin(classes, classes[~held[unit]])]] = False
        return _indices(~held[unit]), _indices(held[unit])

    def unseen(self, fingerprints: Tensor) -> Tensor:
        """Indices of the images that are not among `fingerprints`, nor linked to one that is."""
        units = self.units()
        return _indices(~np.isin(units, units[np.isin(self.fingerprints(), fingerprints)]))


def _indices(chosen: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.flatnonzero(chosen))
