"""The greedy tree: at each node, the balanced split whose sides lie farthest apart."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from anasyn.grouping.distances import Distances
from anasyn.grouping.groups import Sides
from anasyn.grouping.trees import Branch, grow

MAX_ENUMERATED = 14
"""Classes at a node. 14 have 1,716 balanced splits, and each two more have four times as many."""
VALUES_AT_ONCE = 10_000_000
MAX_STARTS = 6
MAX_ROUNDS = 40
SINGLE_SWAPS = 3
"""When no bundle of swaps helps, this many classes of each side are tried in all pairs."""


def greedy_tree(distances: Distances) -> Branch:
    def split(classes: Sequence[int]) -> Sides:
        search = exact_split if len(classes) <= MAX_ENUMERATED else clustered_split
        on_left = search(distances.among(classes))
        on_left = on_left == on_left[0]  # the first goes left, so that a tree has one spelling
        members = torch.tensor(classes)
        return members[on_left].tolist(), members[~on_left].tolist()

    return grow(range(len(distances)), split)


def exact_split(distances: Distances) -> Tensor:
    """The thesis's search over all balanced splits. Returns which classes are on one side."""
    count = len(distances)
    # With equal sides, leaving the first class out skips each split's mirror image.
    choices = torch.tensor(list(itertools.combinations(range(1 - count % 2, count), count // 2)))
    splits = torch.zeros(len(choices), count, dtype=torch.bool).scatter(1, choices, True)
    return _best(distances, splits)[0]


def clustered_split(distances: Distances) -> Tensor:
    """Cut the classes' likeness graph along its smoothest eigenvectors, and refine by swaps."""
    likeness = distances.likeness()
    scale = likeness.sum(1).rsqrt()
    vectors = torch.linalg.eigh(scale * likeness * scale[:, None]).eigenvectors * scale[:, None]
    count = max(1, min(MAX_STARTS, VALUES_AT_ONCE // distances.table.numel()))
    ranks = vectors.T.flip(0)[1 : 1 + count].argsort().argsort()
    refined = [_refine(distances, start < len(distances) // 2) for start in ranks]
    return _best(distances, torch.stack(refined))[0]


def _best(distances: Distances, splits: Tensor) -> tuple[Tensor, float]:
    at_once = max(1, VALUES_AT_ONCE // distances.table.numel())
    values = torch.cat([distances.of_splits(some) for some in splits.split(at_once)])
    return splits[values.argmax()], float(values.max())


def _refine(distances: Distances, on_left: Tensor) -> Tensor:
    """Swap the classes that gain most by moving, for as long as d itself rises."""
    value = _best(distances, on_left[None])[1]
    for _ in range(MAX_ROUNDS):
        order = _gains(distances, on_left).argsort(descending=True, stable=True)
        left, right = order[on_left[order]], order[~on_left[order]]
        sizes = (4**power for power in range(6) if 4**power <= len(left) / 4)
        bundles = [torch.cat([left[:size], right[:size]]) for size in sizes]
        singles = list(torch.cartesian_prod(left[:SINGLE_SWAPS], right[:SINGLE_SWAPS]))
        for moves in filter(None, (bundles, singles)):
            trials = torch.stack([on_left.scatter(0, move, ~on_left[move]) for move in moves])
            trial, trial_value = _best(distances, trials)
            if trial_value > value:
                on_left, value = trial, trial_value
                break
        else:
            break
    return on_left


def _gains(distances: Distances, on_left: Tensor) -> Tensor:
    """By how much the images' distances to the other side grow in all, if one class moves over."""
    table, class_ids = distances.table, distances.class_ids
    gains = torch.zeros(len(distances))
    for side in (on_left, ~on_left):
        members, inside = side.nonzero()[:, 0], side[class_ids]
        own = table[members]
        (first, second), (closest, _) = own.topk(2, dim=0, largest=False)
        across = table[~side].amin(0)
        # The images that it leaves find it closer than the other side was. Its own distance is 0,
        # so that sum takes away all of its own images' distances too.
        gains[members] -= (across - own).clamp_(min=0) @ inside.float()
        gains.index_add_(0, class_ids[inside], second[inside])
        # The images that it joins lose it as their closest class across.
        gains.index_add_(0, members[closest[~inside]], (second - first)[~inside])
    return gains
