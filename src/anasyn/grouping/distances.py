"""How far apart two sets of classes lie in a latent space (thesis 2.2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.grouping.groups import Sides

NEIGHBOURS = 8


@dataclass(frozen=True)
class Distances:
    """The cache from which every d(C1, C2) follows."""

    table: Tensor
    """(classes, images): from each image's latent to the closest latent of each class."""
    class_ids: Tensor
    """(images,)."""

    @classmethod
    def of(cls, latents: Tensor, class_ids: Tensor) -> Self:
        members = latents[class_ids.argsort(stable=True)].split(class_ids.bincount().tolist())
        return cls(torch.stack([torch.cdist(some, latents).amin(0) for some in members]), class_ids)

    def __len__(self) -> int:
        return len(self.table)

    def among(self, classes: Sequence[int]) -> "Distances":
        """For only these classes, numbered in the order given."""
        numbers = torch.full((len(self),), -1)
        numbers[list(classes)] = torch.arange(len(classes))
        class_ids = numbers[self.class_ids]
        return Distances(self.table[list(classes)][:, class_ids >= 0], class_ids[class_ids >= 0])

    def between(self, sides: Sides) -> float:
        """d(C1, C2): the mean distance from an image to the other side, averaged both ways."""
        left, right = sides
        on_left = torch.arange(len(left) + len(right)) < len(left)
        return float(self.among([*left, *right]).of_splits(on_left[None]))

    def of_splits(self, on_left: Tensor) -> Tensor:
        """d for each row of `on_left` (splits, classes). All rows have as many on the left."""
        total = torch.zeros(len(on_left))
        for side in (on_left, ~on_left):
            members = side.nonzero()[:, 1].view(len(side), -1)
            others = ~side[:, self.class_ids]
            total += (self.table[members].amin(1) * others).sum(1) / others.sum(1) / 2
        return total

    def likeness(self) -> Tensor:
        """(classes, classes), symmetric: largest for a class's closest neighbour, then fading."""
        sums = torch.zeros(len(self), len(self)).index_add(1, self.class_ids, self.table)
        means = sums / self.class_ids.bincount()
        means = (means + means.T).fill_diagonal_(torch.inf)
        nearest = means.topk(min(NEIGHBOURS, len(self) - 1), largest=False).values
        spread = (nearest[:, -1:] - nearest[:, :1]) / 2 + 1e-6
        weights = F.normalize(((nearest[:, :1] - means) / spread).exp(), p=1)
        return weights + weights.T
