"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

import math

import torch
from torch import Tensor

from anasyn.classifiers.redrawer import Redrawer
from anasyn.configs import Flat
from anasyn.search.searcher import Found
from anasyn.search.tiles import Pairs


class FlatClassifier(Redrawer):
    """Predicts argmin_c min_z |x - G_c(z)|^2 + R(z) (Schott et al. 2018; Ju and Wagner 2020).

    A class outside the shortlist keeps the energy of its best bank entry, so it too has a finite
    logit and a gradient.
    """

    REACH = 1.45
    """The automatic shortlist takes the classes within this factor of the bank's best energy. An
    image near a boundary has its rivals in reach, so the work goes where the doubt is."""
    LONGEST = 24
    POOL_SHARE = 1 / 4
    """Of many classes, the bank's best are ranked again with the encoder's start, at a tenth of a
    search each."""
    BANK_ONLY_SHARE = 1 / 25
    """Without an encoder, the list may instead grow to this share of the classes."""

    config: Flat

    @property
    def shortlist(self) -> tuple[int, float] | None:
        chosen, classes = self.config.shortlist, len(self.classes)
        if chosen == "auto":
            share = self.POOL_SHARE if self.config.encoder else self.BANK_ONLY_SHARE
            return max(self.LONGEST, int(share * classes)), self.REACH
        return None if chosen == "all" or chosen >= classes else (chosen, math.inf)

    def search(self, targets: Tensor) -> Found:
        found = self.searcher.look_up(targets)
        places, reach = self.shortlist or (len(self.classes), math.inf)
        if self.config.shortlist == "auto" and self.config.encoder and places > self.LONGEST:
            self.searcher.try_encoder(targets, self._best(found, places, reach), found)
            places = self.LONGEST
        pairs = self._best(found, places, reach)
        return found.record(pairs, *self.searcher.descend(targets, pairs, found.states[pairs]))

    def _best(self, found: Found, count: int, reach: float) -> Pairs:
        """Each image's best `count` classes, less those beyond `reach` times the best energy."""
        energies = found.energies * self._scales
        best, classes = energies.topk(min(count, len(self.classes)), largest=False)
        # An energy from the bank is approximate, and can fall a little below zero.
        near = (best - best[:, :1]) / (reach - 1) <= best[:, :1].abs()
        return Pairs.where(torch.zeros_like(found.searched).scatter(1, classes, near))

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        return energies * self._scales

    def opposed(self, classes: Tensor, rivals: Tensor) -> Tensor:
        return super().opposed(classes, rivals) * self._scales

    @property
    def _scales(self) -> Tensor:
        return torch.tensor(self.calibration.scales or 1.0, device=self.device)
