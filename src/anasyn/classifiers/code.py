"""An output code: two searches for each bit, all of them independent."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.redrawer import Redrawer
from anasyn.configs import Code
from anasyn.generators.generator import Generator
from anasyn.grouping.codes import read_code, sides_of
from anasyn.grouping.groups import Grouping
from anasyn.search.searcher import Found
from anasyn.search.tiles import Pairs


class CodeClassifier(Redrawer):
    """Rosenthal 2021, section 2.4. Groups 2 i and 2 i + 1 are the values 0 and 1 of bit i.

    The product of the bits' likelihoods is a sum of energies. We take their mean, which ranks the
    classes alike and stays the energy of one drawing.
    """

    SHOWS_DECISIONS: ClassVar = True
    NATS_PER_WRONG_BIT = 10.0

    config: Code

    def __init__(self, config: Code, classes: NDArray[Any], generator: Generator) -> None:
        super().__init__(config, classes, generator)
        self.codebook = read_code(config.codebook, classes)
        """(classes, bits), bool."""
        self._table("drawers", 2 * torch.arange(self.codebook.shape[1]) + self.codebook)

    @classmethod
    def grouping_for(cls, config: Any, classes: NDArray[Any]) -> Grouping:
        return Grouping.binary(sides_of(read_code(config.codebook, classes)), len(classes))

    def search(self, targets: Tensor) -> Found:
        groups = torch.arange(len(self.grouping), device=targets.device)
        return self.searcher.search(targets, Pairs.of(groups.expand(len(targets), -1)))

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        means = energies[:, self.drawers].mean(2)
        if self.config.decoding == "product":
            return means
        # A count has no gradient. The product supplies one, and breaks ties, from within one count.
        wrong_bits = (energies[:, self.drawers] > energies[:, self.drawers ^ 1]).sum(2)
        unit = self.NATS_PER_WRONG_BIT * self.searcher.generator.prior_weight
        excess = means - means.min(1, keepdim=True).values
        scores = unit * (wrong_bits + excess / (excess + unit))
        best, winners = scores.min(1, keepdim=True)
        return means.gather(1, winners) + (scores - best)
