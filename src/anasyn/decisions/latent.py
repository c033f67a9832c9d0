"""The shared latent space: a constant number of descents, and the class is where the best ends."""

from typing import Any, cast

import torch
from torch import Tensor

from anasyn.configs import Latent
from anasyn.decisions.base import AttackLoss, Shortlisting
from anasyn.generators.shared import SharedGenerator
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import Blueprint, NetworkSpec


class LatentDecision(Shortlisting):
    """An image belongs to the class whose region holds its best latent (Rosenthal 2021, 3).

    Each class's region offers its best start, from the bank or the encoder, and the best few
    descend. A region where no descent ends keeps its start's energy, which gives it a gradient.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        assert isinstance(config, Latent)
        super().__init__(blueprint, min(config.starts, len(blueprint.classes)))
        self.config, self.estimates_radius = config, False

    def make_generator(self, blueprint: Blueprint, seed: int) -> SharedGenerator:
        spec, separation = blueprint.spec(NetworkSpec), self.config.separation
        return SharedGenerator(spec, self.classes, blueprint.shape, seed, separation)

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        found, generator = searcher.look_up(targets), _generator(searcher)
        if searcher.spec.encoder:
            _offer(searcher, found, targets, generator.locate(targets)[0], searched=False)
        searcher.try_nominees(targets, found)
        pairs = Pairs.of(found.energies.topk(self.places, largest=False).indices)
        energies, states = searcher.descend(targets, pairs, found.states[pairs])
        if self.config.regulariser == "prior":
            # That energy is the start's own class's, wherever the descent ends.
            found.record(pairs, energies, states)
        ends = (states + generator.centres[pairs.groups]).view(len(targets), self.places, -1)
        for points in ends.unbind(1):
            _offer(searcher, found, targets, points, searched=True)
        # Only a descent's end may win: a bank entry can lie in another region than its own.
        best = found.energies.where(found.searched, torch.inf).amin(1, keepdim=True)
        floor = best + self.nat / 1000
        energies = found.energies.where(found.searched, found.energies.maximum(floor))
        return Found(energies, found.states, found.searched, pairs.images.bincount())

    def search_attack_losses(self, searcher: Searcher) -> dict[str, AttackLoss]:
        encoder = {"encoder pgd": _region_margin} if searcher.spec.encoder else {}
        return encoder | super().search_attack_losses(searcher)

    def wider_search(self, factor: int) -> dict[str, Any]:
        return {"starts": factor * self.places}


def _generator(searcher: Searcher) -> SharedGenerator:
    return cast(SharedGenerator, searcher.generator)


def _offer(
    searcher: Searcher, found: Found, targets: Tensor, points: Tensor, *, searched: bool
) -> None:
    """Give each target's point to the region that holds it. An end always beats a start."""
    regions = _generator(searcher).log_likelihoods(points).argmax(1)
    pairs, states = Pairs.of(regions[:, None]), points - _generator(searcher).centres[regions]
    energies, _ = searcher.score(targets, pairs, states)
    better = (energies < found.energies[pairs]) | (searched & ~found.searched[pairs])
    kept = pairs.only(better)
    found.energies[kept], found.states[kept] = energies[better], states[better]
    found.searched[kept] = searched


def _region_margin(
    searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor
) -> Tensor:
    """Of the encoder's latent: how much likelier it is under each class than under its rival."""
    logs = _generator(searcher).log_likelihoods(_generator(searcher).locate(targets)[0])
    return logs.gather(1, torch.stack([rivals, class_ids], dim=1)).diff()[:, 0]
