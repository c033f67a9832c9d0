"""The shared latent space: a constant number of descents, and the class is where the best ends."""

import math
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.redrawer import Margins, Redrawer
from anasyn.configs import Latent
from anasyn.data.images import Shape
from anasyn.generators.shared import SharedGenerator
from anasyn.search.searcher import Found
from anasyn.search.tiles import Pairs


class LatentClassifier(Redrawer):
    """Rosenthal 2021, chapter 3.

    Each class's region offers its best start, from the bank or the encoder, and the best few
    descend. A region where no descent ends keeps its start's energy, which gives it a gradient.
    """

    config: Latent

    def __init__(self, config: Latent, classes: NDArray[Any], generator: SharedGenerator) -> None:
        generator.regulariser = config.regulariser
        super().__init__(config, classes, generator)
        # The encoder offers one start in all, and not one for each descent.
        self.searcher.config = replace(config, encoder=False)

    @classmethod
    def untrained(
        cls, config: Any, classes: NDArray[Any], shape: Shape, seed: int
    ) -> SharedGenerator:
        return SharedGenerator(config, len(classes), shape, seed)

    @property
    def generator(self) -> SharedGenerator:
        assert isinstance(self.searcher.generator, SharedGenerator)
        return self.searcher.generator

    def search(self, targets: Tensor) -> Found:
        found = self.searcher.look_up(targets)
        if self.config.encoder:
            self._offer(found, targets, self.generator.locate(targets)[0], searched=False)
        count = min(self.config.starts, len(self.classes))
        pairs = Pairs.of(found.energies.topk(count, largest=False).indices)
        energies, states = self.searcher.descend(targets, pairs, found.states[pairs])
        if self.config.regulariser == "prior":
            # That energy is the start's own class's, wherever the descent ends.
            found.record(pairs, energies, states)
        ends = (states + self.generator.means[pairs.groups]).view(len(targets), count, -1)
        for points in ends.unbind(1):
            self._offer(found, targets, points, searched=True)
        # Only a descent's end may win: a bank entry can lie in another region than its own.
        best = found.energies.where(found.searched, torch.inf).amin(1, keepdim=True)
        floor = best + 1e-3 * self.generator.prior_weight
        energies = found.energies.where(found.searched, found.energies.maximum(floor))
        return Found(energies, found.states, found.searched, pairs.images.bincount())

    def _offer(self, found: Found, targets: Tensor, points: Tensor, *, searched: bool) -> None:
        """Give each target's point to the region that holds it. An end always beats a start."""
        regions = self.generator.log_likelihoods(points).argmax(1)
        pairs, states = Pairs.of(regions[:, None]), points - self.generator.means[regions]
        energies, _ = self.searcher.score(targets, pairs, states)
        better = (energies < found.energies[pairs]) | (searched & ~found.searched[pairs])
        kept = Pairs(pairs.images[better], regions[better])
        found.energies[kept], found.states[kept] = energies[better], states[better]
        found.searched[kept] = searched

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        return energies

    def side_doors(self) -> dict[str, Margins]:
        def encoder(images: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
            points, _ = self.generator.locate(self.likelihood.targets(images))
            both = torch.stack([rivals, classes], dim=1)
            return self.generator.log_likelihoods(points).gather(1, both).diff()[:, 0]

        return super().side_doors() | ({"encoder pgd": encoder} if self.config.encoder else {})

    @property
    def shortlist(self) -> tuple[int, float] | None:
        return (self.config.starts, math.inf) if self.config.starts < len(self.classes) else None

    @property
    def estimates_radius(self) -> bool:
        return False
