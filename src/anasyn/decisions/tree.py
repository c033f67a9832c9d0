"""A class tree: two searches at each node on an image's path, and none anywhere else."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.configs import Tree
from anasyn.decisions.base import AttackLoss, Decision
from anasyn.generators.generator import Generator
from anasyn.grouping.groups import Grouping
from anasyn.grouping.trees import list_nodes, read_tree
from anasyn.search.envelope import with_gradient
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import Blueprint, NetworkSpec, SearchSpec

SHALLOW_DEPTH = 2
"""The thesis gives the nodes down to this depth larger latents, as they draw many classes."""


class Level(NamedTuple):
    """The sides of all nodes at one depth. Tensors are (images, sides)."""

    scores: Tensor
    """A side's energy, and the margins lost on the way to it. Infinite if it was not searched."""
    followed: Tensor
    losses: Tensor
    """What a searched side adds to the energies of its classes."""


class TreeDecision(Decision):
    """An image takes the side that redraws it better, from the root down (Rosenthal 2021, 2.1).

    With a beam, it follows the best few of all the sides that it meets at each depth.

    Groups 2 i and 2 i + 1 are the two sides of node i. A leaf that an image reaches has the energy
    of its own drawing, and any margins lost on the way. Any other class adds to the best of those
    the margin by which its side lost, and one bit for each unsearched node below. So an attack on
    such a class works first on the node where the paths part, and then on the next.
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
        self.beam = 1 if self.hedge else blueprint.config.beam or 1
        self.gap = blueprint.spec(SearchSpec).beam_gap * self.nat
        self.nodes = list_nodes(read_tree(blueprint.config.splits, blueprint.classes))
        self.members = sides = [side for node in self.nodes for side in node.sides]
        self.estimates_radius = not self.hedge and self.beam == 1
        self.level_sizes = [2 * count for count in Counter(n.depth for n in self.nodes).values()]
        """The number of groups at each depth."""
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
        return Grouping.binary(self.members, self.classes)

    def make_generator(self, blueprint: Blueprint, seed: int) -> Generator:
        spec = blueprint.spec(NetworkSpec)
        extra = (spec.shallow_latent_size - spec.latent_size) * spec.graded_latents
        growth = extra / math.log(max(2, *map(len, self.nodes[0].sides)))
        sizes = [
            spec.shallow_latent_size
            if node.depth <= SHALLOW_DEPTH
            else spec.latent_size + round(growth * math.log(len(side)))
            for node in self.nodes
            for side in node.sides
        ]
        return Generator(spec, self.members, blueprint.shape, seed, sizes)

    @property
    def searches_per_image(self) -> int:
        return sum(min(size, 2 * self.beam) for size in self.level_sizes)

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        found = searcher.nothing_found(targets)
        images = torch.arange(len(targets), device=targets.device)
        nodes, levels = torch.zeros_like(images), self._walk(found.energies, found.searched)
        for below in self._by_depth(self.below):
            groups = torch.stack([2 * nodes, 2 * nodes + 1], dim=1).flatten()
            searcher.search(targets, Pairs(images.repeat_interleave(2), groups), found)
            images, places = (next(levels).followed & (below > 0)).nonzero().T
            if len(nodes := below[places]) == 0:
                break
        return found

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        levels = self._walk(energies, searched)
        _, followed, losses = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        losses = losses.where(searched, math.log(2) * self.nat)  # (images, groups)
        detours = F.pad(losses, (0, 1))[:, self.paths].sum(2)  # (images, classes)
        leaves = self.class_groups[:, 0]
        arrived = (energies[:, leaves] + detours).where(reached := followed[:, leaves], torch.inf)
        return arrived.where(reached, arrived.min(1, keepdim=True).values + detours)

    def margin_weights(self, class_ids: Tensor, rivals: Tensor) -> Tensor:
        """On one path, to lose where the two classes part is to be misclassified."""
        if self.beam > 1:
            return super().margin_weights(class_ids, rivals)
        ours, theirs = self.paths[class_ids], self.paths[rivals]
        depths = (ours != theirs).int().argmax(1, keepdim=True)
        weights = torch.zeros(len(class_ids), self.groups, device=class_ids.device)
        weights.scatter_(1, theirs.gather(1, depths), 1)
        return weights.scatter_(1, ours.gather(1, depths), -1)

    def search_attack_losses(self, searcher: Searcher) -> dict[str, AttackLoss]:
        losses = super().search_attack_losses(searcher)
        return losses | {"beam pgd": self._room_in_beam} if self.beam > 1 else losses

    def wider_search(self, factor: int) -> dict[str, Any]:
        return {"beam": factor * self.beam} if self.beam > 1 else {}

    def rival_scores(self, logits: Tensor, class_ids: Tensor, count: int) -> tuple[Tensor, int]:
        """One rival for each node on the class's path. A second would repeat the same attack."""
        if self.beam > 1:
            return logits, count
        # (images, classes): the depth at which each class's path parts from the true one's.
        partings = (self.paths == self.paths[class_ids, None]).cumprod(2).sum(2)
        best = logits.scatter_reduce(1, partings, logits, "amax", include_self=False)
        places = torch.arange(self.classes, device=logits.device).expand_as(partings)
        places = places.where(logits == best.gather(1, partings), -1)
        chosen = places.scatter_reduce(1, partings, places, "amax", include_self=False)
        return logits.where(places == chosen.gather(1, partings), -torch.inf), self.paths.shape[1]

    def _by_depth(self, table: Tensor) -> tuple[Tensor, ...]:
        """Views of a table whose last axis is the groups."""
        return torch.split(table, self.level_sizes, dim=-1)

    def _walk(self, energies: Tensor, searched: Tensor) -> Iterator[Level]:
        """From the root down. A depth's energies are read only when its turn comes."""
        above = energies.new_zeros(len(energies), 2)  # the margins lost on the way to each side
        for ours, asked, below in zip(
            *map(self._by_depth, (energies, searched, self.below)), strict=True
        ):
            sides = torch.unflatten(ours, 1, (-1, 2))
            lost = (sides - sides.flip(2)).relu().flatten(1)
            scores = (ours + above + lost).where(asked, torch.inf)
            if self.hedge:
                yield Level(scores, asked & (lost < self.hedge), lost)
            else:
                # A stable sort, so that a tie falls the same way in any batch.
                order = scores.argsort(dim=1, stable=True)
                behind = (scores - scores.gather(1, order[:, :1])).where(asked, 0)
                followed = torch.zeros_like(asked).scatter(1, order[:, : self.beam], True)
                followed &= asked & (behind < self.gap)
                dropped = lost if self.beam == 1 else behind - above
                yield Level(scores, followed, lost.where(followed, dropped))
            above = (above + lost)[:, below > 0].repeat_interleave(2, dim=1)

    def _room_in_beam(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, _: Tensor
    ) -> Tensor:
        """By how much each class's path stays in the beam, at the depth where that is least."""
        with torch.no_grad():
            found = self.search(searcher, targets)
        levels = self._walk(with_gradient(searcher, targets, found), found.searched)
        on_path = found.searched.new_zeros(len(targets), self.groups + 1)
        on_path = on_path.scatter(1, self.paths[class_ids], True)[:, :-1] & found.searched
        rooms = []
        for (scores, _, _), is_own in zip(levels, self._by_depth(on_path), strict=True):
            others = F.pad(scores.masked_fill(is_own, torch.inf), (0, self.beam), value=torch.inf)
            best = others.topk(self.beam, largest=False).values
            bar = best[:, -1].minimum(best[:, 0] + self.gap)
            rooms.append(bar - scores.where(is_own, -torch.inf).amax(1))
        return torch.stack(rooms).amin(0)
