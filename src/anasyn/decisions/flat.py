"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

import math
from typing import Any

import torch
from torch import Tensor

from anasyn.configs import Flat
from anasyn.decisions.base import Shortlisting
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import Blueprint, SearchSpec


class FlatDecision(Shortlisting):
    """Predicts argmin_c s_c min_z |x - G_c(z)|^2 + R(z) (Schott et al. 2018; Ju and Wagner 2020).

    The scales s are 1, except in binary ABS. A class outside the shortlist keeps the energy of its
    best bank entry, so it too has a finite logit and a gradient.
    """

    RERANKED_SHARE = 1 / 4
    """Of many classes, the bank's best are ranked again with the encoder's start, at a tenth of a
    search each."""
    BANK_ONLY_SHARE = 1 / 25
    """Without an encoder, the list may instead grow to this share of the classes."""

    scales: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        config, classes = blueprint.config, len(blueprint.classes)
        search = blueprint.spec(SearchSpec)
        assert isinstance(config, Flat)
        if config.shortlist == "auto":
            share = self.RERANKED_SHARE if search.encoder else self.BANK_ONLY_SHARE
            places = max(search.max_shortlist, int(share * classes))
            super().__init__(blueprint, places, search.shortlist_factor)
        else:
            super().__init__(blueprint, classes if config.shortlist == "all" else config.shortlist)
        reranks = search.encoder and self.factor < math.inf
        self.searched_places = search.max_shortlist if reranks else self.places
        self.scales = torch.ones(classes)

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        found = self._starts(searcher, targets)
        pairs = self._best(found, self.searched_places)
        return found.record(pairs, *searcher.descend(targets, pairs, found.states[pairs]))

    def answers(self, searcher: Searcher, targets: Tensor) -> Tensor:
        """A descent only lowers an energy, so a leader whose start stays ahead needs none."""
        found = self._starts(searcher, targets)
        pairs, leaders = self._best(found, self.searched_places), self._leaders(found)
        own, is_rival = Pairs.of(leaders[:, None]), pairs.groups != leaders[pairs.images]
        found.energies[own] = searcher.score(targets, own, found.states[own])[0]

        def descend(some: Pairs) -> None:
            if len(some.images):
                rows, places = some.images.unique(return_inverse=True)  # for the encoder
                inputs = targets[rows], Pairs(places, some.groups), found.states[some]
                found.record(some, *searcher.descend(*inputs))

        descend(pairs.only(is_rival))
        descend(own.only(self._leaders(found) != leaders))
        return self._leaders(found)

    def drawing_energies(self, energies: Tensor) -> Tensor:
        return energies * self.scales

    def margin_weights(self, class_ids: Tensor, rivals: Tensor) -> Tensor:
        return super().margin_weights(class_ids, rivals) * self.scales

    def wider_search(self, factor: int) -> dict[str, Any]:
        return {"shortlist": "all"}

    def _starts(self, searcher: Searcher, targets: Tensor) -> Found:
        found = searcher.look_up(targets)
        if self.places > self.searched_places:
            searcher.try_encoder(targets, self._best(found, self.places), found)
        searcher.try_nominees(targets, found)
        return found

    def _leaders(self, found: Found) -> Tensor:
        return self.drawing_energies(found.energies).argmin(1)

    def _best(self, found: Found, count: int) -> Pairs:
        """Each image's best `count` classes, less those beyond the factor."""
        energies = self.drawing_energies(found.energies)
        best, classes = energies.topk(min(count, self.classes), largest=False)
        # An energy from the bank is approximate, and can fall a little below zero.
        near = (best - best[:, :1]) / (self.factor - 1) <= best[:, :1].abs()
        return Pairs.where(torch.zeros_like(found.searched).scatter(1, classes, near))
