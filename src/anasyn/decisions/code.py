"""An output code: two searches for each bit, all of them independent."""

import functools

import torch
from torch import Tensor

from anasyn.configs import Code
from anasyn.decisions.base import Decision
from anasyn.grouping.codes import read_code, sides_of
from anasyn.grouping.groups import Grouping
from anasyn.specs import Blueprint


class CodeDecision(Decision):
    """Each bit of a class's codeword is a contest between two groups (Rosenthal 2021, 2.4).

    Groups 2 i and 2 i + 1 are the values 0 and 1 of bit i. The product of the bits' likelihoods is
    a sum of energies. We take their mean, which ranks the classes alike and stays the energy of
    one drawing.
    """

    shows_contests = True
    NATS_PER_WRONG_BIT = 10.0
    """Under Hamming decoding. It only sets the logits' scale, as that of a clear margin."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.config, Code)
        self.counts_wrong_bits = blueprint.config.decoding == "hamming"
        self.codebook = read_code(blueprint.config.codebook, blueprint.classes)
        """(classes, bits), bool."""
        self.members = [side for sides in sides_of(self.codebook) for side in sides]
        self._table("class_groups", torch.arange(0, self.groups, 2) + self.codebook)

    @functools.cached_property
    def grouping(self) -> Grouping:
        return Grouping.binary(self.members, self.classes)

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        means = self.drawing_energies(energies)
        if not self.counts_wrong_bits:
            return means
        # A count has no gradient. The product supplies one, and breaks ties, from within one count.
        wrong_bits = (energies[:, self.class_groups] > energies[:, self.class_groups ^ 1]).sum(2)
        unit = self.NATS_PER_WRONG_BIT * self.nat
        excess = means - means.min(1, keepdim=True).values
        scores = unit * (wrong_bits + excess / (excess + unit))
        best, winners = scores.min(1, keepdim=True)
        return means.gather(1, winners) + (scores - best)
