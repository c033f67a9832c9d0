"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

import math

import torch
from torch import Tensor

from anasyn.classifiers.redrawer import Margins, Redrawer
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

    def search(self, targets: Tensor) -> Found:
        found, shortlist = self.searcher.look_up(targets), self.config.shortlist
        classes = len(self.classes)
        if shortlist != "auto":
            pairs = self._best(found, classes if shortlist == "all" else shortlist, math.inf)
        elif self.config.encoder:
            if (pool := int(self.POOL_SHARE * classes)) > self.LONGEST:
                self.searcher.try_encoder(targets, self._best(found, pool, self.REACH), found)
            pairs = self._best(found, self.LONGEST, self.REACH)
        else:
            longest = max(self.LONGEST, int(self.BANK_ONLY_SHARE * classes))
            pairs = self._best(found, longest, self.REACH)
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

    def side_doors(self) -> dict[str, Margins]:
        shortlist = self.config.shortlist
        if shortlist == "all":
            return {}
        places, reach = (1, self.REACH) if shortlist == "auto" else (shortlist, 1.0)
        return {"shortlist pgd": lambda x, y, _: self._bank_margins(x, y, places, reach)}

    @property
    def _scales(self) -> Tensor:
        return torch.tensor(self.calibration.scales or 1.0, device=self.device)
