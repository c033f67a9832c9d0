"""The loss of every method that trains one autoencoder per group."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.generators.priors import gaussian_divergence
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.searching import SearchingPipeline
from anasyn.robustness.norms import L2, Linf
from anasyn.robustness.pgd import differentiate, pgd
from anasyn.search.tiles import Pairs
from anasyn.specs import TrainingSpec
from anasyn.training.batches import Sampler, augment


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
    BANK_BUDGET, STEPS = 5000, 2
    """The search in training is short: it is run for every update, and its bank for every round."""

    def __init__(
        self, pipeline: SearchingPipeline, spec: TrainingSpec, grouping: Grouping, sampler: Sampler
    ) -> None:
        self.pipeline, self.generator, self.spec = pipeline, pipeline.generator, spec
        self.grouping, self.sampler = grouping, sampler
        self.searches_per_answer = pipeline.decision.searches_per_image
        self.search_spec = replace(
            pipeline.search_spec,
            bank=max(8, self.BANK_BUDGET // len(grouping)),
            exact_bank=False,
            steps=self.STEPS,
            descent="newton",
            encoder=self.generator.warp is not None,  # so small a bank cannot cover a warp
            compiled=False,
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
        """Cross-entropy between the searched energies of each image's group and its nearest rival.

        At a latent that minimises the energy, the gradient through the search is zero, so the
        search itself runs without gradients.
        """
        searcher = self.pipeline.searcher
        rivals = self.grouping.rivals(owners.cpu()).to(images.device)
        energies, starts, *_ = searcher.look_up(targets)
        contenders = torch.stack([owners, energies.where(rivals, math.inf).argmin(dim=1)], dim=1)
        rough = energies.gather(1, contenders).diff()[:, 0]
        hard = rough.topk(math.ceil(self.HARD_SHARE * len(images)), largest=False).indices
        targets, pairs = targets[hard], Pairs.of(contenders[hard])
        with torch.no_grad():
            _, states = searcher.descend(targets, pairs, starts[hard[pairs.images], pairs.groups])

        def margins(targets: Tensor, states: Tensor) -> Tensor:
            energies = searcher.score(targets, pairs, states)[0].view(-1, 2)
            return energies.diff()[:, 0] / (self.TEMPERATURE * self.generator.prior_weight)

        loss = self.DISCRIMINATIVE_WEIGHT * F.softplus(-margins(targets, states)).mean()
        if not self.spec.attack_radius:
            return loss
        likelihood = self.generator.likelihood
        # A threshold is a defence in Linf, and none in L2.
        norm = (Linf if likelihood.threshold else L2)(self.generator.shape)
        margin = partial(differentiate, lambda points: margins(likelihood.targets(points), states))
        with torch.no_grad():
            moved = pgd(margin, images[hard], norm, self.spec.attack_radius, steps=1).last
            targets = likelihood.targets(moved)
            _, followed = searcher.descend(targets, pairs, states, warm_steps=self.STEPS)
        # A bounded loss: many of these examples are lost for good, and chasing them costs more
        # robustness on the rest than it gains.
        return loss + self.ATTACK_WEIGHT * torch.sigmoid(-margins(targets, followed)).mean()
