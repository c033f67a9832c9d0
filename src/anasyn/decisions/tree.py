"""A class tree: two searches at each node on an image's path, and none anywhere else."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.configs import Tree
from anasyn.decisions.base import Decision
from anasyn.generators.generator import Generator
from anasyn.grouping.groups import Grouping
from anasyn.grouping.trees import list_nodes, read_tree
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import Blueprint, NetworkSpec

SHALLOW_DEPTH = 2
"""The thesis gives the nodes down to this depth larger latents, as they draw many classes."""


class TreeDecision(Decision):
    """An image takes the side that redraws it better, from the root down (Rosenthal 2021, 2.1).

    Groups 2 i and 2 i + 1 are the two sides of node i. The leaf that an image reaches has the
    energy of its own drawing. Any other class adds to that the margin by which its side lost, and
    one bit for each unsearched node below. So an attack on such a class works first on the node
    where the paths part, and then on the next.
    """

    shows_contests = True

    paths: Tensor
    """(classes, depth): each class's groups from the root, padded with the number of groups."""
    below: Tensor
    """(groups,): the node that splits each group, or -1 for a single class."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.config, Tree)
        self.hedge = blueprint.config.hedge * self.nat
        self.nodes = list_nodes(read_tree(blueprint.config.splits, blueprint.classes))
        sides = [side for node in self.nodes for side in node.sides]
        self.groups, self.estimates_radius = len(sides), not self.hedge
        paths = torch.full((self.classes, self.nodes[-1].depth), len(sides))
        for group, side in enumerate(sides):
            paths[side, self.nodes[group // 2].depth - 1] = group
        self._table("paths", paths)
        self._table("class_groups", paths.where(paths < len(sides), -1).amax(1, keepdim=True))
        # Nodes are listed in the order of the groups that they split.
        splits = torch.tensor([len(side) > 1 for side in sides])
        self._table("below", splits.cumsum(0).where(splits, -1))

    @functools.cached_property
    def grouping(self) -> Grouping:
        return Grouping.binary([node.sides for node in self.nodes], self.classes)

    def make_generator(self, blueprint: Blueprint, seed: int) -> Generator:
        spec = blueprint.spec(NetworkSpec)
        sizes = [
            spec.shallow_latent_size if node.depth <= SHALLOW_DEPTH else spec.latent_size
            for node in self.nodes
            for _ in node.sides
        ]
        return Generator(spec, self.groups, blueprint.shape, seed, sizes)

    @property
    def searches_per_image(self) -> int:
        return 2 * self.paths.shape[1]

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        found = searcher.nothing_found(targets)
        images = torch.arange(len(targets), device=targets.device)
        nodes = torch.zeros_like(images)
        while len(images):
            groups = torch.stack([2 * nodes, 2 * nodes + 1], dim=1).flatten()
            pairs = Pairs(images.repeat_interleave(2), groups)
            searcher.search(targets, pairs, found)
            onward = self._followed(found.energies[pairs]) & (self.below[groups] > 0)
            images, nodes = pairs.images[onward], self.below[groups[onward]]
        return found

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        leaves = self.class_groups[:, 0]
        losses = _lost_by(energies).where(searched, math.log(2) * self.nat)  # (images, groups)
        detours = F.pad(losses, (0, 1))[:, self.paths].sum(2)  # (images, classes)
        reached = (searched & self._followed(energies))[:, leaves]
        arrived = (energies[:, leaves] + detours).where(reached, torch.inf)
        return arrived.where(reached, arrived.min(1, keepdim=True).values + detours)

    def margin_weights(self, class_ids: Tensor, rivals: Tensor) -> Tensor:
        """Only the node where the two paths part: to lose there is to be misclassified."""
        ours, theirs = self.paths[class_ids], self.paths[rivals]
        depths = (ours != theirs).int().argmax(1, keepdim=True)
        weights = torch.zeros(len(class_ids), self.groups, device=class_ids.device)
        weights.scatter_(1, theirs.gather(1, depths), 1)
        return weights.scatter_(1, ours.gather(1, depths), -1)

    def rival_scores(self, logits: Tensor, class_ids: Tensor, count: int) -> tuple[Tensor, int]:
        """One rival for each node on the class's path. A second would repeat the same attack."""
        # (images, classes): the depth at which each class's path parts from the true one's.
        partings = (self.paths == self.paths[class_ids, None]).cumprod(2).sum(2)
        best = logits.scatter_reduce(1, partings, logits, "amax", include_self=False)
        places = torch.arange(self.classes, device=logits.device).expand_as(partings)
        places = places.where(logits == best.gather(1, partings), -1)
        chosen = places.scatter_reduce(1, partings, places, "amax", include_self=False)
        return logits.where(places == chosen.gather(1, partings), -torch.inf), self.paths.shape[1]

    def _followed(self, energies: Tensor) -> Tensor:
        """For energies with each node's two sides adjacent, which sides an image goes down."""
        winners = F.one_hot(energies.unflatten(-1, (-1, 2)).argmin(-1), 2).flatten(-2).bool()
        return winners | (_lost_by(energies) < self.hedge)


def _lost_by(energies: Tensor) -> Tensor:
    """By how much each side lost at its node."""
    sides = torch.unflatten(energies, -1, (-1, 2))
    return (sides - sides.flip(-1)).relu().flatten(-2)
