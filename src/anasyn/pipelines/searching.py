"""The pipeline of every method that searches the latents of decoders. Its lens is the pixels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anasyn.decisions.base import AttackLoss, Decision
from anasyn.errors import AnasynError
from anasyn.pipelines.base import Energies, Evidence, PairwiseMargin, Pipeline, Radii
from anasyn.pipelines.explanations import Contest, Redrawing, Samples
from anasyn.search.bank import largest_bank
from anasyn.search.envelope import with_gradient
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import MAX_STEPS, Blueprint, SearchSpec


class SearchingPipeline(Pipeline):
    CLOSE_CALL = 3.0
    """In nats. Reduced precision is not trusted with a smaller margin."""
    SPARE_CANDIDATES = 7
    """A class that was not searched has only a rough rank, so an explanation searches this many
    more than it shows."""
    DRAWN_PIXELS_PER_BATCH = 400_000_000
    """Makes a slow search's batches short enough, at some seconds, for a progress bar to move."""

    searches_latents = True
    searcher: Searcher

    def __init__(self, decision: Decision, blueprint: Blueprint, seed: int) -> None:
        super().__init__()
        self.blueprint, self.decision, self.nodes = blueprint, decision, decision.nodes
        self.generator = decision.make_generator(blueprint, seed)
        self.likelihood, self.search_spec = self.generator.likelihood, blueprint.spec(SearchSpec)
        self.threshold = self.likelihood.threshold
        self.max_threshold = self.likelihood.max_threshold
        plain = self.generator.spec.likelihood == "pixels"
        self.draws_each_class = plain and decision.class_groups.shape[1] == 1
        if self.search_spec.encoder and not self.generator.spec.has_encoder:
            raise AnasynError("This model was saved without its encoders. Use encoder=False.")

    def prepare(self, search: SearchSpec | None = None) -> None:
        """Training passes a quicker `search` than the model's own."""
        self.searcher = Searcher(self.generator, search or self.search_spec)

    def forward(self, images: Tensor) -> Energies:
        targets = self.likelihood.targets(images)
        found = self._search(targets)
        energies = with_gradient(self.searcher, targets, found)
        return Energies(self.decision.decide(energies, found.searched), found.searches)

    def answers(self, images: Tensor) -> Tensor:
        if self.search_spec.half:
            return super().answers(images)
        return self.decision.answers(self.searcher, self.likelihood.targets(images))

    def evidence(self, images: Tensor, count: int) -> Evidence:
        targets, decision = self.likelihood.targets(images), self.decision
        found = self._search(targets)
        energies = decision.decide(found.energies, found.searched)
        contests = [self._contests(images, targets, found, row) for row in range(len(images))]
        ranked = energies.argsort(dim=1, stable=True)[:, : count + self.SPARE_CANDIDATES]
        groups = decision.class_groups[ranked].flatten(1)
        missing = torch.zeros_like(found.searched).scatter(1, groups, True) & ~found.searched
        if missing.any():
            self.searcher.search(targets, Pairs.where(missing), found)
        drawn = decision.drawing_energies(found.energies)
        rivals = ranked[:, 1:].gather(1, drawn.gather(1, ranked[:, 1:]).argsort(dim=1, stable=True))
        leading = torch.cat([ranked[:, :1], rivals], dim=1)[:, :count]
        pictures = [
            self._pictures(images, targets, found, decision.drawing_weights(class_ids))
            for class_ids in leading.unbind(1)
        ]
        drawn = drawn.gather(1, leading)
        return Evidence(energies, leading, drawn, torch.stack(pictures, 1), contests)

    def samples(self, count: int) -> list[Samples]:
        latents, groups = self.searcher.bank.latents[None, :count], self.decision.class_groups
        return [
            Samples(
                self._members(int(group)),
                self.likelihood.shown(self.generator.draw(latents, group[None])[0]).cpu().numpy(),
            )
            for group in (groups[:, 0] if groups.shape[1] == 1 else groups.unique())
        ]

    def margin(
        self, images: Tensor, class_ids: Tensor, rivals: Tensor, *, unrolled: bool = False
    ) -> Tensor:
        targets = self.likelihood.targets(images)
        return self.decision.margin(self.searcher, targets, class_ids, rivals, unrolled)[0]

    def rival_scores(self, logits: Tensor, class_ids: Tensor, count: int) -> tuple[Tensor, int]:
        return self.decision.rival_scores(logits, class_ids, count)

    def rival_pictures(
        self, images: Tensor, class_ids: Tensor, rivals: Tensor
    ) -> tuple[Tensor, Tensor]:
        targets = self.likelihood.targets(images)
        margins, found = self.decision.margin(self.searcher, targets, class_ids, rivals, False)
        weights = self.decision.margin_weights(class_ids, rivals).relu()
        return margins, self._pictures(images, targets, found, weights)

    def search_attack_losses(self) -> dict[str, PairwiseMargin]:
        def on_images(
            loss: AttackLoss, images: Tensor, class_ids: Tensor, rivals: Tensor
        ) -> Tensor:
            return loss(self.searcher, self.likelihood.targets(images), class_ids, rivals)

        losses = self.decision.search_attack_losses(self.searcher)
        return {name: partial(on_images, loss) for name, loss in losses.items()}

    def larger_search(self, factor: int) -> dict[str, Any]:
        spec = self.search_spec
        return self.decision.wider_search(factor) | {
            "bank": min(factor * spec.bank, largest_bank(self.generator, spec)),
            "steps": min(factor * max(1, spec.steps), MAX_STEPS),
            "compiled": False,
        }

    def linearise(self, images: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
        pairs, targets = (
            Pairs.of(self.decision.class_groups[class_ids]),
            self.likelihood.targets(images),
        )
        states = self.searcher.descend(targets, pairs, self.searcher.starts(targets, pairs))[1]
        latents, groups = states[:, None, None, : self.generator.latent_size], pairs.groups[:, None]
        parts = zip(*map(self.generator.linearise, latents, groups), strict=True)
        drawings, tangents = (self.likelihood.sharp(torch.cat(part)[:, 0]) for part in parts)
        return drawings, tangents * (2 / self.decision.nat) ** 0.5  # a latent costs nat |z|^2 / 2

    @property
    def fitted_scales(self) -> Tensor | None:
        return self.decision.scales if self.threshold else None

    def radius_estimator(self) -> Radii | None:
        holds = self.likelihood.is_pixel_distance and self.decision.estimates_radius
        return self._estimate_radius if holds else None

    @property
    def batch_size(self) -> int:
        if self.generator.noise.device.type != "cpu":
            return super().batch_size
        passes = self.decision.searches_per_image * (self.search_spec.steps + 1)
        pixels = passes * self.searcher.draws * self.generator.drawing_cost
        return min(super().batch_size, max(16, self.DRAWN_PIXELS_PER_BATCH // pixels))

    def _estimate_radius(self, images: Tensor) -> Tensor:
        """ABS's formula, for every rival in every contest of the predicted class."""
        membership = self.decision.grouping.membership.to(images.device)
        contest = self.decision.grouping.contest.to(images.device)
        own = Pairs.where(membership.T[self(images).values.argmin(1)])
        contested = contest[own.groups, None] == contest  # (own pairs, groups)
        wanted = images.new_zeros(len(images), len(contest))
        wanted.index_add_(0, own.images, contested.float())
        targets = self.likelihood.targets(images)
        found = self.searcher.search(targets, Pairs.where(wanted))
        drawings = self.searcher.score(targets, own, found.states[own])[1]
        distances = (targets[own.images] - drawings).norm(dim=1, keepdim=True)
        energies = found.energies[own.images]
        radii = (energies - found.energies[own][:, None]) / (2 * (energies.sqrt() + distances))
        radii = radii.where(contested, torch.inf).scatter(1, own.groups[:, None], torch.inf)
        least = images.new_full((len(images),), torch.inf)
        return least.scatter_reduce(0, own.images, radii.amin(1), "amin").relu()

    @torch.no_grad()
    def _search(self, targets: Tensor) -> Found:
        if not self.search_spec.half:
            return self.decision.search(self.searcher, targets)
        with torch.autocast(targets.device.type):
            found = self.decision.search(self.searcher, targets)
        best = self.decision.decide(found.energies, found.searched).topk(2, largest=False).values
        close = (best.diff()[:, 0] < self.CLOSE_CALL * self.decision.nat).nonzero()[:, 0]
        if len(close):
            again = self.decision.search(self.searcher, targets[close])
            again.searches.add_(found.searches[close])
            for table, rows in zip(found, again, strict=True):
                table[close] = rows
        return found

    def _contests(self, images: Tensor, targets: Tensor, found: Found, row: int) -> list[Contest]:
        if not self.decision.shows_contests:
            return []
        groups = found.searched[row].nonzero()[:, 0]
        pairs = Pairs(torch.full_like(groups, row), groups)
        pictures = self._pair_pictures(images, targets, found, pairs).cpu().numpy()
        members, energies = map(self._members, groups.tolist()), found.energies[pairs].tolist()
        sides = list(map(Redrawing, members, energies, pictures.reshape(-1, *self.blueprint.shape)))
        return list(zip(sides[::2], sides[1::2], strict=True))

    def _members(self, group: int) -> list[Any]:
        return list(self.blueprint.classes[sorted(self.decision.members[group])].tolist())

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
