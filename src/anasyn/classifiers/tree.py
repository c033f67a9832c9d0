"""A class tree: two searches at each node on an image's path, and none anywhere else."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.redrawer import Redrawer
from anasyn.configs import Tree
from anasyn.data.images import Shape
from anasyn.generators.generator import Generator
from anasyn.grouping.groups import Grouping
from anasyn.grouping.trees import Node, list_nodes, read_tree
from anasyn.search.searcher import Found
from anasyn.search.tiles import Pairs

SHALLOW_DEPTH = 2


class TreeClassifier(Redrawer):
    """Rosenthal 2021, section 2.1. Groups 2 i and 2 i + 1 are the two sides of node i.

    The leaf that an image reaches has the energy of its own drawing. Any other class adds to that
    the margin by which its side lost, and one bit for each unsearched node below. So an attack on
    such a class works first on the node where the paths part, and then on the next.
    """

    SHOWS_DECISIONS: ClassVar = True

    config: Tree
    paths: Tensor
    """(classes, depth): each class's groups from the root, padded with the number of groups."""
    below: Tensor
    """(groups,): the node that splits each group, or -1 for a single class."""

    def __init__(self, config: Tree, classes: NDArray[Any], generator: Generator) -> None:
        super().__init__(config, classes, generator)
        self.nodes = _nodes(config, classes)
        sides = [side for node in self.nodes for side in node.sides]
        paths = torch.full((len(classes), self.nodes[-1].depth), len(sides))
        for group, side in enumerate(sides):
            paths[side, self.nodes[group // 2].depth - 1] = group
        self._table("paths", paths)
        self._table("drawers", paths.where(paths < len(sides), -1).amax(1, keepdim=True))
        # Nodes are listed in the order of the groups that they split.
        splits = torch.tensor([len(side) > 1 for side in sides])
        self._table("below", splits.cumsum(0).where(splits, -1))

    @classmethod
    def grouping_for(cls, config: Any, classes: NDArray[Any]) -> Grouping:
        return Grouping.binary([node.sides for node in _nodes(config, classes)], len(classes))

    @classmethod
    def untrained(cls, config: Any, classes: NDArray[Any], shape: Shape, seed: int) -> Generator:
        sizes = [
            config.shallow_latent_size if node.depth <= SHALLOW_DEPTH else config.latent_size
            for node in _nodes(config, classes)
            for _ in node.sides
        ]
        return Generator(config, len(sizes), shape, seed, torch.tensor(sizes))

    def search(self, targets: Tensor) -> Found:
        found = self.searcher.nothing_found(targets)
        images = torch.arange(len(targets), device=targets.device)
        nodes = torch.zeros_like(images)
        while len(images):
            groups = torch.stack([2 * nodes, 2 * nodes + 1], dim=1).flatten()
            pairs = Pairs(images.repeat_interleave(2), groups)
            self.searcher.search(targets, pairs, found)
            onward = self._followed(found.energies[pairs]) & (self.below[groups] > 0)
            images, nodes = pairs.images[onward], self.below[groups[onward]]
        return found

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        leaves, one_bit = self.drawers[:, 0], math.log(2) * self.searcher.generator.prior_weight
        steps = _regrets(energies).where(searched, one_bit)
        detours = F.pad(steps, (0, 1))[:, self.paths].sum(2)
        reached = (searched & self._followed(energies))[:, leaves]
        arrived = (energies[:, leaves] + detours).where(reached, torch.inf)
        return arrived.where(reached, arrived.min(1, keepdim=True).values + detours)

    def opposed(self, classes: Tensor, rivals: Tensor) -> Tensor:
        """Only the node where the two paths part: to lose there is to be misclassified."""
        ours, theirs = self.paths[classes], self.paths[rivals]
        depths = (ours != theirs).int().argmax(1, keepdim=True)
        weights = torch.zeros(len(classes), len(self.grouping), device=classes.device)
        return weights.scatter(1, theirs.gather(1, depths), 1).scatter(
            1, ours.gather(1, depths), -1
        )

    def rank_rivals(self, logits: Tensor, classes: Tensor) -> Tensor:
        """One rival for each node on the class's path. A second would repeat the same attack."""
        partings = (self.paths == self.paths[classes, None]).cumprod(2).sum(2)
        best = logits.scatter_reduce(1, partings, logits, "amax", include_self=False)
        places = torch.arange(len(self.classes), device=logits.device).expand_as(partings)
        places = places.where(logits == best.gather(1, partings), -1)
        chosen = places.scatter_reduce(1, partings, places, "amax", include_self=False)
        return logits.where(places == chosen.gather(1, partings), -torch.inf)

    @property
    def estimates_radius(self) -> bool:
        return super().estimates_radius and not self.config.hedge

    def _followed(self, energies: Tensor) -> Tensor:
        """For energies with each node's two sides adjacent, which sides an image goes down."""
        winners = F.one_hot(energies.unflatten(-1, (-1, 2)).argmin(-1), 2).flatten(-2).bool()
        doubt = self.config.hedge * self.searcher.generator.prior_weight
        return winners | (_regrets(energies) < doubt)


def _nodes(config: Tree, classes: NDArray[Any]) -> list[Node]:
    return list_nodes(read_tree(config.splits, classes))


def _regrets(energies: Tensor) -> Tensor:
    """By how much each side lost at its node."""
    sides = torch.unflatten(energies, -1, (-1, 2))
    return (sides - sides.flip(-1)).relu().flatten(-2)
