"""Labelled images, and a fair way to hold some of them out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.data.images import Images, Shape, as_tensor
from anasyn.data.labels import Labels, as_labels
from anasyn.seeds import stream
from anasyn.tensors import digest


@dataclass(frozen=True)
class Split:
    """Checked images (NCHW; uint8, or floats in [0, 1]) and their labels."""

    images: Tensor
    labels: NDArray[Any]

    @classmethod
    def of(cls, images: Images, labels: Labels, shape: Shape | None = None) -> Self:
        tensor = as_tensor(images, shape).cpu()
        return cls(tensor, as_labels(labels, len(tensor)))

    @property
    def shape(self) -> Shape:
        return Shape(*self.images.shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> "Split":
        return Split(self.images[indices], self.labels[indices.numpy()])

    def digest(self) -> str:
        """A fingerprint of the images, the labels and their order."""
        return digest([self.images], (self.shape, self.labels.tolist()))

    def hold_out(self, share: float, seed: int) -> tuple[Tensor, Tensor]:
        """Indices (kept, held out), with `share` of each class held out.

        Copies of an image stay on one side. Every class keeps at least one image, and gives one if
        it has two that differ.
        """
        hashes = np.array([digest([image]) for image in self.images])
        _, first, original = np.unique(hashes, return_index=True, return_inverse=True)
        distinct = np.sort(first)[torch.randperm(len(first), generator=stream(seed, "hold out"))]
        held = np.zeros(len(self), dtype=bool)
        _, classes = np.unique(self.labels, return_inverse=True)
        by_class = distinct[classes[distinct].argsort(kind="stable")]
        for members in np.split(by_class, np.bincount(classes[distinct]).cumsum()[:-1]):
            held[members[1:][: max(1, round(share * len(members)))]] = True
        # A class whose images all repeat another's has no distinct image, and must not vanish.
        held = held[first[original]] & np.isin(classes, classes[distinct])
        return torch.from_numpy(np.flatnonzero(~held)), torch.from_numpy(np.flatnonzero(held))
