"""The loss of every method that trains one autoencoder per group."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.generators.priors import gaussian_divergence
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.searching import SearchingPipeline
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, pgd
from anasyn.robustness.threats import Threat
from anasyn.search.tiles import Pairs
from anasyn.specs import TrainingSpec
from anasyn.training.batches import Sampler, augment
from anasyn.training.defaults import training_threat


class AutoencoderObjective:
    """Each group redraws its own images. Later on, it must also beat its rivals on them."""

    DISCRIMINATIVE_FROM = 0.5
    """The share of training before which decoders are too poor to be worth searching."""
    DISCRIMINATIVE_WEIGHT, ATTACK_WEIGHT = 10.0, 40.0
    """In nats, against a redrawing error of some tens. The bounded loss has the smaller slope."""
    TEMPERATURE = 2.0
    """In nats. A margin of a few of these no longer counts."""
    HARD_SHARE = 0.4
    """The share of a batch, that with the smallest margins in the bank, which is searched. It must
    reach past the images that the attack always breaks, to those that training can still save."""
    BANK_BUDGET, STEPS, LINEARISED_GROUPS = 5000, 2, 128
    """The search in training is short: it is run for every update, and its bank for every round."""

    def __init__(
        self, pipeline: SearchingPipeline, spec: TrainingSpec, grouping: Grouping, sampler: Sampler
    ) -> None:
        self.pipeline, self.generator, self.spec = pipeline, pipeline.generator, spec
        self.grouping, self.sampler, self.threat = grouping, sampler, training_threat(spec)
        self.searches_per_answer = pipeline.decision.searches_per_image
        self.search_spec = replace(
            pipeline.search_spec,
            bank=max(8, self.BANK_BUDGET // len(grouping)),
            exact_bank=False,
            steps=self.STEPS,
            descent="newton",
            encoder=self.generator.warp is not None,  # so small a bank cannot cover a warp
            compiled=False,
            linearised_groups=self.LINEARISED_GROUPS,
        )

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        """One loss per update of a round."""
        searches = self.spec.discriminative and progress >= self.DISCRIMINATIVE_FROM
        if searches:
            self.pipeline.eval().prepare(self.search_spec)
        while True:
            groups, tiles = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.spec.augment, rng).flatten(1)
            groups, targets = groups.to(images.device), self.generator.likelihood.targets(images)
            self.generator.train()
            loss = self._generative(targets.unflatten(0, tiles.shape[:2]), groups, rng)
            if searches:
                self.generator.eval()
                owners = groups.repeat_interleave(tiles.shape[1])
                loss = loss + self._discriminative(images, targets, owners)
            yield loss

    def answers(self, images: Tensor) -> Tensor:
        """Under the short search of training."""
        self.pipeline.eval().prepare(self.search_spec)
        return self.pipeline.forward(images).values.argmin(1)

    def _generative(self, targets: Tensor, groups: Tensor, rng: torch.Generator) -> Tensor:
        generator = self.generator
        means, log_deviations = generator.encode(targets, groups)
        noise, samples = torch.randn(2, *means.shape, generator=rng).to(means.device)
        latents = generator.used(means + log_deviations.exp() * noise, groups)
        errors = generator.likelihood.fit(generator.decode(groups)(latents)[0], targets).errors
        loss = errors.mean() / generator.prior_weight  # in nats, like every other term
        if generator.spec.kl:
            loss = loss + gaussian_divergence(means, log_deviations).mean()
        return loss + generator.latent_loss(latents, generator.used(samples, groups), groups)

    def _discriminative(self, images: Tensor, targets: Tensor, owners: Tensor) -> Tensor:
        """Cross-entropy between the searched energies of an image's group and its nearest rivals.

        At a latent that minimises the energy, the gradient through the search is zero, so the
        search itself runs without gradients.
        """
        searcher = self.pipeline.searcher
        contenders = self.grouping.contenders(owners.cpu()).to(images.device)
        energies, starts = searcher.look_up_among(targets, contenders)
        count = min(self.spec.rivals, contenders.shape[1] - 1)
        nearest, places = energies[:, 1:].topk(count, largest=False)
        rough, places = nearest[:, 0] - energies[:, 0], F.pad(places + 1, (1, 0))
        hard = rough.topk(math.ceil(self.HARD_SHARE * len(images)), largest=False).indices
        chosen = hard[:, None], places[hard]  # (hard images, 1 + rivals), the own group first
        targets, pairs = targets[hard], Pairs.of(contenders[chosen])
        with torch.no_grad():
            _, states = searcher.descend(targets, pairs, starts[chosen].flatten(0, 1))
        loss = (
            self.DISCRIMINATIVE_WEIGHT * F.softplus(-self._margins(targets, pairs, states)).mean()
        )
        if self.threat is None:
            return loss
        targets, states = self._attacked(self.threat, images[hard], pairs, states)
        # A bounded loss: many of these examples are lost for good, and chasing them costs more
        # robustness on the rest than it gains.
        lost = torch.sigmoid(-self._margins(targets, pairs, states))
        return loss + self.ATTACK_WEIGHT * lost.mean()

    def _margins(self, targets: Tensor, pairs: Pairs, states: Tensor) -> Tensor:
        """Of each image's first pair, over a soft minimum of its others."""
        energies = self.pipeline.searcher.score(targets, pairs, states)[0].view(len(targets), -1)
        logits = -energies / (self.TEMPERATURE * self.generator.prior_weight)
        return logits[:, 0] - logits[:, 1:].logsumexp(1)

    @torch.no_grad()
    def _attacked(
        self, threat: Threat, images: Tensor, pairs: Pairs, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets of adversarial examples, and the states that the search follows them to."""
        descend, targets_of = self.pipeline.searcher.descend, self.generator.likelihood.targets

        def margin(points: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal states
            if points is not images:  # or the next step would aim at drawings that have moved on
                _, states = descend(targets_of(points), pairs, states, warm_steps=1)
            return differentiate(lambda x: self._margins(targets_of(x), pairs, states), points)

        norm = NORMS[threat.norm](self.generator.shape)
        targets = targets_of(pgd(margin, images, norm, threat.epsilon, self.spec.attack_steps).last)
        return targets, descend(targets, pairs, states, warm_steps=self.STEPS)[1]
