"""What all classifiers share that search a latent space. Each adds only its decision."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.base import Classifier, Energies, Evidence
from anasyn.classifiers.explanations import Decision, Redrawing, Samples
from anasyn.configs import SEARCH_SETTINGS, Autoencoders
from anasyn.data.images import Images, Shape
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import FreeGain, Likelihood
from anasyn.grouping.groups import Grouping
from anasyn.search.bank import largest_bank
from anasyn.search.envelope import with_gradient
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs

Margins = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From flat images, their classes and a rival for each, to a margin that is differentiable."""


class Duel(NamedTuple):
    margins: Tensor
    """(images,), in units of energy and differentiable in the images."""
    rival_pictures: Callable[[], Tensor]
    """What the rival's side drew, (images, pixels)."""


class Redrawer(Classifier):
    """A subclass says which groups there are, which to search, and what their energies decide."""

    SHOWS_DECISIONS: ClassVar[bool] = False
    CLOSE_CALL = 3.0
    """In nats. Reduced precision is not trusted with a smaller margin."""

    config: Autoencoders
    drawers: Tensor
    """(classes, count): the groups whose mean drawing stands for each class."""

    def __init__(self, config: Any, classes: NDArray[Any], generator: Generator) -> None:
        super().__init__(config, classes, generator.likelihood)
        if config.encoder and generator.encoders is None:
            raise AnasynError("This model was saved without its encoders. Use encoder=False.")
        self.grouping = self.grouping_for(config, classes)
        self.searcher = Searcher(generator.eval().requires_grad_(False), config)
        self._table("drawers", torch.arange(len(classes))[:, None])
        self.eval()

    @classmethod
    def grouping_for(cls, config: Any, classes: NDArray[Any]) -> Grouping:
        return Grouping.flat(len(classes))

    @classmethod
    def untrained(cls, config: Any, classes: NDArray[Any], shape: Shape, seed: int) -> Generator:
        return Generator(config, len(cls.grouping_for(config, classes)), shape, seed)

    def search(self, targets: Tensor) -> Found:
        """Run the searches that the decision needs. It is called without gradients."""
        raise NotImplementedError

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        """From the groups' energies to the classes', whose argmin is the answer."""
        raise NotImplementedError

    def opposed(self, classes: Tensor, rivals: Tensor) -> Tensor:
        """(images, groups): weights on the energies that sum to a class's margin over a rival."""
        weights = torch.zeros(len(classes), len(self.grouping), device=classes.device)
        share = torch.full(self.drawers[classes].shape, 1 / self.drawers.shape[1]).to(weights)
        return weights.scatter(1, self.drawers[rivals], share).scatter_add(
            1, self.drawers[classes], -share
        )

    def rank_rivals(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Scores, highest for the rivals that an attack should try first."""
        return logits

    def side_doors(self) -> dict[str, Margins]:
        """By name, margins whose fall misleads the search, rather than the decoders."""

        def dropping(images: Tensor, classes: Tensor, rivals: Tensor) -> Tensor:
            return -self._outside_shortlist(self.likelihood.targets(images), classes)

        return {"shortlist pgd": dropping} if self.shortlist else {}

    @property
    def shortlist(self) -> tuple[int, float] | None:
        """If the bank can keep a class from being searched: the places, and their reach."""
        return None

    @property
    def estimates_radius(self) -> bool:
        """The estimate needs an energy whose root moves no faster than the image does."""
        return type(self.likelihood) is Likelihood

    @property
    def can_start_atlas(self) -> bool:
        return self.drawers.shape[1] == 1 and not isinstance(self.likelihood, FreeGain)

    @classmethod
    def from_weights(
        cls, config: Any, classes: NDArray[Any], shape: Shape, weights: Mapping[str, Tensor]
    ) -> Self:
        generator = cls.untrained(config, classes, shape, seed=0)
        if not any(name.startswith("encoders.") for name in weights):
            generator.encoders = None
        generator.load_state_dict(weights)
        return cls(config, classes, generator)

    def weights(self) -> Mapping[str, Tensor]:
        return self.searcher.generator.state_dict()

    def with_search(self, **changes: Any) -> Self:
        """The same weights under other values of `SEARCH_SETTINGS`. The calibration is kept."""
        known = [field.name for field in fields(self.config) if field.name in SEARCH_SETTINGS]
        if changes.get("shortlist") == "all" and "shortlist" not in known:
            del changes["shortlist"]  # it asks for no shortlist, and there is none
        if unknown := changes.keys() - known:
            raise AnasynError(
                f"{min(unknown)} is not a search setting of {self.config.name}. "
                f"Use {', '.join(known)}."
            )
        generator = copy.deepcopy(self.searcher.generator)
        model = type(self)(replace(self.config, **changes), self.classes, generator)
        model.calibration, model.seen = self.calibration, self.seen
        model.held_out_by_position = self.held_out_by_position
        return model

    def with_larger_search(self, factor: int) -> Self:
        assert self.config.bank
        most = largest_bank(self.config, len(self.grouping), self.shape)
        bank, steps = min(factor * self.config.bank, most), factor * max(1, self.config.steps)
        return self.with_search(bank=bank, steps=steps, shortlist="all")

    def energies(self, images: Tensor) -> Energies:
        targets = self.likelihood.targets(images)
        with torch.no_grad():
            found = self._search_in_half(targets) if self.config.half else self.search(targets)
        energies = with_gradient(self.searcher, targets, found)
        return Energies(self.decide(energies, found.searched), found.searches)

    def duel(
        self, images: Tensor, classes: Tensor, rivals: Tensor, *, unrolled: bool = False
    ) -> Duel:
        """Search only the groups that decide between each flat image's class and its rival.

        A rival must also get on the shortlist, so a margin is the larger of those two hurdles.
        With `unrolled`, the margins' gradient runs through every step of the descent.
        """
        targets, weights = self.likelihood.targets(images), self.opposed(classes, rivals)
        with torch.set_grad_enabled(unrolled):
            found = self.searcher.search(targets, Pairs.where(weights))
        energies = found.energies if unrolled else with_gradient(self.searcher, targets, found)
        margins = (weights * energies).sum(1)
        if self.shortlist:
            hurdles = torch.stack([margins, self._outside_shortlist(targets, rivals)])
            # Where the two are close, the gradient serves both.
            blend = (hurdles.detach() / self.searcher.generator.prior_weight).softmax(0)
            margins = hurdles.detach().amax(0) + (blend * (hurdles - hurdles.detach())).sum(0)
        return Duel(margins, lambda: self._pictures(images, targets, found, weights.relu()))

    def estimate_radius(self, images: Images) -> NDArray[Any]:
        """For each image, an *estimate* of the L2 distance to the nearest other answer.

        It is a bound only if every search found its global optimum, which nothing guarantees. It
        searches every group in every contest of the predicted class, whatever the shortlist.
        """
        if not self.estimates_radius:
            raise AnasynError(
                "The radius estimate does not hold for a binary model, a free gain, a tree that "
                "follows both branches, or a shared latent space."
            )
        membership, contest = self.grouping.membership.T, self.grouping.contest
        membership, contest = membership.to(self.device), contest.to(self.device)

        def estimate(batch: Tensor) -> tuple[Tensor]:
            if len(batch) == 0:
                return (batch.new_zeros(0),)
            batch = batch.flatten(1)
            own = Pairs.where(membership[self.energies(batch).values.argmin(1)])
            contested = contest[own.groups, None] == contest
            wanted = torch.zeros(len(batch), len(contest), device=self.device)
            found = self.searcher.search(
                batch, Pairs.where(wanted.index_add(0, own.images, contested.float()))
            )
            drawings = self.searcher.score(batch, own, found.states[own])[1]
            distances = (batch[own.images] - drawings).norm(dim=1, keepdim=True)
            energies = found.energies[own.images]
            radii = (energies - found.energies[own][:, None]) / (2 * (energies.sqrt() + distances))
            radii = radii.where(contested, torch.inf).scatter(1, own.groups[:, None], torch.inf)
            least = batch.new_full((len(batch),), torch.inf)
            return (least.scatter_reduce(0, own.images, radii.amin(1), "amin").relu(),)

        return self._map(estimate, images)[0].numpy()

    def samples(self, count: int = 8) -> list[Samples]:
        latents, generator = self.searcher.bank.latents[None, :count], self.searcher.generator
        groups = self.drawers[:, 0] if self.drawers.shape[1] == 1 else self.drawers.unique()
        return [
            Samples(
                self._members(int(group)),
                self.likelihood.shown(generator.draw(latents, group[None])[0]).cpu().numpy(),
            )
            for group in groups
        ]

    def evidence(self, images: Tensor, leading: Tensor) -> Evidence:
        targets = self.likelihood.targets(images)
        found = self.search(targets)
        decisions = [self._decisions(images, targets, found, row) for row in range(len(images))]
        wanted = torch.zeros_like(found.searched).scatter(1, self.drawers[leading].flatten(1), True)
        if (missing := wanted & ~found.searched).any():
            self.searcher.search(targets, Pairs.where(missing), found)
        shares = [
            torch.zeros_like(found.energies).scatter(1, groups, 1 / groups.shape[1])
            for groups in self.drawers[leading].unbind(1)
        ]
        return Evidence(
            torch.stack([(share * found.energies).sum(1) for share in shares], dim=1),
            torch.stack([self._pictures(images, targets, found, share) for share in shares], dim=1),
            decisions,
        )

    def _search_in_half(self, targets: Tensor) -> Found:
        with torch.autocast(targets.device.type):
            found = self.search(targets)
        margins = self.decide(found.energies, found.searched).topk(2, largest=False).values.diff()
        close = (margins[:, 0] < self.CLOSE_CALL * self.searcher.generator.prior_weight).nonzero()
        if len(close):
            again = self.search(targets[close[:, 0]])
            again.searches.add_(found.searches[close[:, 0]])
            for table, rows in zip(found, again, strict=True):
                table[close[:, 0]] = rows
        return found

    def _decisions(self, images: Tensor, targets: Tensor, found: Found, row: int) -> list[Decision]:
        if not self.SHOWS_DECISIONS:
            return []
        groups = found.searched[row].nonzero()[:, 0]
        pairs = Pairs(torch.full_like(groups, row), groups)
        energies = found.energies[pairs]
        pictures = self._pair_pictures(images, targets, found, pairs)
        sides = [
            Redrawing(self._members(group), float(energy), picture.view(self.shape).numpy())
            for group, energy, picture in zip(
                groups.tolist(), energies, pictures.cpu(), strict=True
            )
        ]
        logits = -energies.view(-1, 2) / self.calibration.temperature
        return [
            Decision((sides[2 * number], sides[2 * number + 1]), (left, right))
            for number, (left, right) in enumerate(logits.softmax(1).tolist())
        ]

    def _members(self, group: int) -> list[Any]:
        return list(self.classes[self.grouping.membership[group].numpy()].tolist())

    @torch.no_grad()
    def _pictures(self, images: Tensor, targets: Tensor, found: Found, weights: Tensor) -> Tensor:
        """Each image's weighted mean picture over the groups."""
        pairs = Pairs.where(weights)
        shares = (weights / weights.sum(1, keepdim=True))[pairs][:, None]
        pictures = shares * self._pair_pictures(images, targets, found, pairs)
        return torch.zeros_like(images).index_add(0, pairs.images, pictures)

    def _pair_pictures(self, images: Tensor, targets: Tensor, found: Found, pairs: Pairs) -> Tensor:
        _, drawings = self.searcher.score(targets, pairs, found.states[pairs])
        return self.likelihood.in_pixels(drawings, images[pairs.images])

    def _outside_shortlist(self, targets: Tensor, classes: Tensor) -> Tensor:
        """By how much each class's bank energy is too high for the shortlist."""
        assert self.shortlist
        places, reach = self.shortlist
        energies = with_gradient(self.searcher, targets, self.searcher.look_up(targets))
        energies = self.decide(energies, torch.zeros_like(energies, dtype=torch.bool))
        others = energies.scatter(1, classes[:, None], torch.inf)
        best = others.topk(min(places, len(self.classes)), largest=False).values
        bar = best[:, -1] if reach == math.inf else best[:, -1].minimum(reach * best[:, 0])
        return energies.gather(1, classes[:, None])[:, 0] - bar

    def _table(self, name: str, table: Tensor) -> None:
        """A tensor that follows the model's device, and is not saved."""
        self.register_buffer(name, table.to(self.device), persistent=False)
