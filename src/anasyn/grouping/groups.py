"""The membership matrix that makes a flat model, a tree and an output code the same thing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Sides = tuple[Sequence[int], Sequence[int]]
"""Two disjoint sets of classes, by position."""


@dataclass(frozen=True)
class Grouping:
    """Groups of classes, each with one decoder (after Allwein, Schapire and Singer 2000).

    Groups compete within a *contest*: all classes of a flat model, the two sides of a tree's node,
    the two values of a code's bit. The groups of one contest share no class.
    """

    membership: Tensor
    """(groups, classes), bool."""
    contest: Tensor
    """(groups,): the number of each group's contest. All contests have equally many groups."""

    @classmethod
    def flat(cls, classes: int) -> Self:
        """One group per class, all in one contest."""
        return cls(torch.eye(classes, dtype=torch.bool), torch.zeros(classes, dtype=torch.long))

    @classmethod
    def whole(cls, classes: int) -> Self:
        """One group of all classes: an unconditional model."""
        return cls(torch.ones(1, classes, dtype=torch.bool), torch.zeros(1, dtype=torch.long))

    @classmethod
    def binary(cls, members: Sequence[Sequence[int]], classes: int) -> Self:
        """From each group's classes. Groups 2 i and 2 i + 1 are the two sides of contest i."""
        return cls(membership_table(members, classes), torch.arange(len(members)) // 2)

    def __len__(self) -> int:
        return len(self.contest)

    def contenders(self, groups: Tensor) -> Tensor:
        """(len(groups), groups in a contest): each of `groups`, and then those it competes with."""
        contests = self.contest.argsort(stable=True).view(int(self.contest.max()) + 1, -1)
        members = contests[self.contest[groups]]
        rivals = members[members != groups[:, None]].view(len(groups), -1)
        return torch.cat([groups[:, None], rivals], dim=1)


def membership_table(members: Sequence[Sequence[int]], classes: int) -> Tensor:
    """(groups, classes), bool, from each group's classes."""
    groups = [group for group, own in enumerate(members) for _ in own]
    table = torch.zeros(len(members), classes, dtype=torch.bool)
    table[groups, list(itertools.chain(*members))] = True
    return table
