"""The membership matrix that makes a flat model, a tree and an output code the same thing."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grouping:
    """Groups of classes, each with one decoder (after Allwein, Schapire and Singer 2000).

    Groups compete within a *contest*: all classes of a flat model, the two sides of a tree's node,
    the two values of a code's bit. The groups of one contest share no class.
    """

    membership: Tensor
    """(groups, classes), bool."""
    contest: Tensor
    """(groups,): the number of each group's contest."""

    @classmethod
    def flat(cls, classes: int) -> Self:
        """One group per class, all in one contest."""
        return cls(torch.eye(classes, dtype=torch.bool), torch.zeros(classes, dtype=torch.long))

    def __len__(self) -> int:
        return len(self.contest)

    def rivals(self, groups: Tensor) -> Tensor:
        """(len(groups), all groups), bool: which others each of `groups` competes with."""
        same_contest = self.contest[groups, None] == self.contest
        return same_contest.scatter(1, groups[:, None], False)
