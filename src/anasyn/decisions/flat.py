"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

import math
from typing import Any

import torch
from torch import Tensor

from anasyn.configs import Flat
from anasyn.decisions.base import AttackLoss, Shortlisting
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
        is_worth_it = bool(search.start_factor) or self.places > search.max_shortlist
        self.reranks = is_worth_it and search.encoder and self.factor < math.inf
        self.start_factor = (self.reranks and search.start_factor) or self.factor
        self.searched_places = search.max_shortlist if self.reranks else self.places
        self.scales = torch.ones(classes)

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        found, pairs = self._shortlist(searcher, targets)
        return found.record(pairs, *searcher.descend(targets, pairs, found.states[pairs]))

    def answers(self, searcher: Searcher, targets: Tensor) -> Tensor:
        """A descent only lowers an energy, so a leader whose start stays ahead needs none."""
        found, pairs = self._shortlist(searcher, targets)
        leaders = self._leaders(found)
        own, is_rival = Pairs.of(leaders[:, None]), pairs.groups != leaders[pairs.images]
        found.energies[own] = searcher.score(targets, own, found.states[own])[0]

        def descend(some: Pairs) -> None:
            if len(some.images):
                found.record(some, *searcher.descend(*some.among(targets), found.states[some]))

        descend(pairs.only(is_rival))
        descend(own.only(self._leaders(found) != leaders))
        return self._leaders(found)

    def drawing_energies(self, energies: Tensor) -> Tensor:
        return energies * self.scales

    def margin_weights(self, class_ids: Tensor, rivals: Tensor) -> Tensor:
        return super().margin_weights(class_ids, rivals) * self.scales

    def wider_search(self, factor: int) -> dict[str, Any]:
        return {"shortlist": "all"}

    def search_attack_losses(self, searcher: Searcher) -> dict[str, AttackLoss]:
        def room(searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor) -> Tensor:
            return -self._start_excess(searcher, targets, class_ids, rivals)

        losses = super().search_attack_losses(searcher)
        return losses | {"start pgd": room} if self.reranks else losses

    def _hurdles(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor
    ) -> list[Tensor]:
        hurdles = super()._hurdles(searcher, targets, class_ids, rivals)
        if self.reranks:
            hurdles.append(self._start_excess(searcher, targets, rivals, class_ids))
        return hurdles

    def _start_excess(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, others: Tensor
    ) -> Tensor:
        """By how much each class's start is too high to be searched beside that of another."""
        pairs = Pairs.of(torch.stack([class_ids, others], dim=1))
        from_bank, _ = searcher.score(targets, pairs, searcher.starts(targets, pairs))
        starts = from_bank.minimum(searcher.guesses(targets, pairs)[0]) * self.scales[pairs.groups]
        return starts[::2] - self.start_factor * starts[1::2]

    def _shortlist(self, searcher: Searcher, targets: Tensor) -> tuple[Found, Pairs]:
        """Every class's best start, and the pairs that are to descend."""
        found = searcher.look_up(targets)
        bar = self._bar(found, self.factor)
        if self.reranks:
            listed = self._best(found, self.places, bar)
            has_rivals = listed.images.bincount()[listed.images] > 1
            if has_rivals.any():
                searcher.try_encoder(targets, listed.only(has_rivals), found)
        searcher.try_nominees(targets, found)
        bar = bar.minimum(self._bar(found, self.start_factor))
        return found, self._best(found, self.searched_places, bar)

    def _leaders(self, found: Found) -> Tensor:
        return self.drawing_energies(found.energies).argmin(1)

    def _bar(self, found: Found, factor: float) -> Tensor:
        """(images, 1). An energy from the bank is approximate, and can fall to zero or below."""
        best = self.drawing_energies(found.energies).amin(1, keepdim=True)
        return best + (factor - 1) * best.abs().clamp(min=torch.finfo().tiny)

    def _best(self, found: Found, count: int, bar: Tensor) -> Pairs:
        """Each image's best `count` classes, less those above the bar."""
        energies = self.drawing_energies(found.energies)
        best, classes = energies.topk(min(count, self.classes), largest=False)
        return Pairs.where(torch.zeros_like(found.searched).scatter(1, classes, best <= bar))
