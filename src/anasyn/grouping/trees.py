"""Class trees: how they are grown, listed, and read from a user's names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from anasyn.errors import AnasynError
from anasyn.grouping.groups import Sides
from anasyn.grouping.names import match_once

Branch: TypeAlias = "int | tuple[Branch, Branch]"
"""A class's position, or two branches."""


class Node(NamedTuple):
    depth: int
    """The root's is 1."""
    sides: Sides


def grow(classes: Sequence[int], split: Callable[[Sequence[int]], Sides]) -> Branch:
    """Split the classes, and then each side, until every class stands alone."""
    if len(classes) == 1:
        return classes[0]
    left, right = split(classes)
    return grow(left, split), grow(right, split)


def halves(items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The thesis's naive split: in order, with the odd one on the left."""
    middle = (len(items) + 1) // 2
    return items[:middle], items[middle:]


def leaves(branch: Any) -> list[Any]:
    """From left to right. The branch may hold positions or names."""
    if not isinstance(branch, tuple):
        return [branch]
    return [leaf for side in branch for leaf in leaves(side)]


def list_nodes(tree: Branch) -> list[Node]:
    """Depth by depth, and from left to right."""
    nodes, queue = [], [(1, tree)]
    for depth, branch in queue:
        if isinstance(branch, tuple):
            nodes.append(Node(depth, (leaves(branch[0]), leaves(branch[1]))))
            queue += [(depth + 1, side) for side in branch]
    return nodes


def named(branch: Branch, classes: NDArray[Any]) -> Any:
    """With each class's label in place of its position."""
    if isinstance(branch, tuple):
        return tuple(named(side, classes) for side in branch)
    return classes[branch].item()


def read_tree(names: Any, classes: NDArray[Any]) -> Branch:
    """From nested tuples that name each class once. One of more than two is halved in order."""
    positions = iter(match_once(leaves(names), classes, "tree"))

    def read(branch: Any) -> Branch:
        if not isinstance(branch, tuple):
            return next(positions)
        if not branch:
            raise AnasynError("The tree has an empty list. Remove it.")
        if len(branch) == 1:
            return read(branch[0])
        left, right = halves(branch)
        return read(left), read(right)

    return read(names)
