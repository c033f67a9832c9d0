"""The shared latent space: a constant number of descents, and the class is where the best ends."""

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
        found, generator = self.searcher.look_up(targets), self.generator
        if self.config.encoder:
            regions, states = self._placed(generator.locate(targets)[0])
            pairs = Pairs.of(regions[:, None])
            energies, _ = self.searcher.score(targets, pairs, states)
            _keep_better(found, pairs, energies, states, energies < found.energies[pairs])
        count = min(self.config.starts, len(self.classes))
        pairs = Pairs.of(found.energies.topk(count, largest=False).indices)
        energies, states = self.searcher.descend(targets, pairs, found.states[pairs])
        regions, states = self._placed(states + generator.means[pairs.groups])
        for start in range(count):
            ends = Pairs.of(regions[start::count, None])
            better = ~found.searched[ends] | (energies[start::count] < found.energies[ends])
            _keep_better(found, ends, energies[start::count], states[start::count], better)
            found.searched[ends] = True
        # Only a descent's end may win: a bank entry can lie in another region than its own.
        best = energies.view(-1, count).amin(1, keepdim=True)
        floor = best + 1e-3 * self.generator.prior_weight
        energies = found.energies.where(found.searched, found.energies.maximum(floor))
        return Found(energies, found.states, found.searched, pairs.images.bincount())

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        return energies

    def search_pairs(self, targets: Tensor, pairs: Pairs, found: Found | None = None) -> Found:
        """A descent that leaves its region no longer speaks for that class, so its start does."""
        starts = self.searcher.starts(targets, pairs)
        _, states = self.searcher.descend(targets, pairs, starts)
        regions, _ = self._placed(states + self.generator.means[pairs.groups])
        states = states.where((regions == pairs.groups)[:, None], starts)
        energies, _ = self.searcher.score(targets, pairs, states)
        return (found or self.searcher.nothing_found(targets)).record(pairs, energies, states)

    def side_doors(self) -> dict[str, Margins]:
        def ranking(images: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
            return self._bank_margins(images, classes, self.config.starts, 1.0)

        def encoder(images: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
            points, _ = self.generator.locate(self.likelihood.targets(images))
            both = self.generator.log_likelihoods(points).gather(
                1, torch.stack([rivals, classes], 1)
            )
            return both.diff()[:, 0]

        return {"shortlist pgd": ranking} | (
            {"encoder pgd": encoder} if self.config.encoder else {}
        )

    @property
    def estimates_radius(self) -> bool:
        return False

    def _placed(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's region, and its latent as measured from that region's mean."""
        regions = self.generator.log_likelihoods(points).argmax(1)
        return regions, points - self.generator.means[regions]


def _keep_better(
    found: Found, pairs: Pairs, energies: Tensor, states: Tensor, rows: Tensor
) -> None:
    kept = Pairs(pairs.images[rows], pairs.groups[rows])
    found.energies[kept], found.states[kept] = energies[rows], states[rows]
