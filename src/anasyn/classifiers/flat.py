"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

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
    LONGEST, LONGEST_SHARE = 24, 1 / 25
    """It takes at most this many classes, or this share of them if that is more."""

    config: Flat

    def search(self, targets: Tensor) -> Found:
        found, shortlist = self.searcher.look_up(targets), self.config.shortlist
        longest = max(self.LONGEST, self.LONGEST_SHARE * len(self.classes))
        places = {"all": len(self.classes), "auto": longest}.get(str(shortlist), shortlist)
        energies = found.energies * self._scales
        best, classes = energies.topk(min(int(places), len(self.classes)), largest=False)
        # An energy from the bank is approximate, and can fall a little below zero.
        reach = (self.REACH - 1) * best[:, :1].abs() if shortlist == "auto" else torch.inf
        listed = torch.zeros_like(found.searched).scatter(1, classes, best - best[:, :1] <= reach)
        pairs = Pairs.where(listed)
        return found.record(pairs, *self.searcher.descend(targets, pairs, found.states[pairs]))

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
