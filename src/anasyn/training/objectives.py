"""The loss of every method that trains one autoencoder per group."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.generators.priors import gaussian_divergence
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.searching import SearchingPipeline
from anasyn.specs import TrainingSpec
from anasyn.training.batches import Sampler, augment
from anasyn.training.defaults import within
from anasyn.training.discriminative import DiscriminativeLoss


class AutoencoderObjective:
    """Each group redraws its own images. Later on, it must also beat its rivals on them."""

    MIN_CONTESTED, MAX_CONTESTED = 0.15, 0.5
    """As shares of training. Later the rate is too low, and earlier the decoders are too poor."""
    NAMING_WEIGHT = 10.0
    """Of the cross-entropy of the encoder's own guess at the class, against its selector's cost."""
    BANK_BUDGET, MIN_BANK, STEPS = 5000, 2, 2
    """The search in training is short: it is run for every update, and its bank for every round."""

    def __init__(
        self, pipeline: SearchingPipeline, spec: TrainingSpec, grouping: Grouping, sampler: Sampler
    ) -> None:
        self.pipeline, self.generator, self.spec = pipeline, pipeline.generator, spec
        self.grouping, self.sampler = grouping, sampler
        share = spec.contested_updates * pipeline.decision.classes / max(1, spec.updates)
        self.contested_from = 1 - within(self.MIN_CONTESTED, share, self.MAX_CONTESTED)
        self.searches_per_answer = pipeline.decision.searches_per_image
        own = pipeline.search_spec
        self.search_spec = replace(
            own,
            bank=within(self.MIN_BANK, self.BANK_BUDGET // len(grouping), own.bank),
            bank_growth=0.0,
            exact_bank=False,
            steps=self.STEPS,
            descent="newton",
            # So small a bank can cover neither a warp nor many classes.
            encoder=bool(self.generator.warp or self.generator.spec.selector_size),
            compiled=False,
        )

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        """One loss per update of a round, in nats."""
        generator, discriminative = self.generator, None
        if self.spec.discriminative and progress >= self.contested_from:
            self.pipeline.eval().prepare(self.search_spec)
            discriminative = DiscriminativeLoss(self.pipeline.searcher, self.spec, self.grouping)
        while True:
            groups, tiles, class_ids = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.spec.augment, rng).flatten(1)
            groups, class_ids = groups.to(images.device), class_ids.to(images.device)
            targets = generator.likelihood.targets(images).unflatten(0, class_ids.shape)
            features = generator.train().features(targets, groups)
            error, loss = self._generative(targets, features, groups, rng)
            if generator.spec.selector_size:
                logits = generator.class_logits(features).flatten(0, 1)
                loss = loss + self.NAMING_WEIGHT * F.cross_entropy(logits, class_ids.flatten())
            if discriminative:
                generator.eval()
                owners, features = groups.repeat_interleave(tiles.shape[1]), features.flatten(0, 1)
                seen = images, targets.flatten(0, 1), features
                error = error + discriminative(*seen, owners, error.detach())
            yield loss + error / generator.prior_weight

    def answers(self, images: Tensor) -> Tensor:
        """Under the short search of training."""
        self.pipeline.eval().prepare(self.search_spec)
        return self.pipeline.answers(images)

    def _generative(
        self, targets: Tensor, features: Tensor, groups: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor | float]:
        """The mean redrawing error, and the latents' loss in nats."""
        generator = self.generator
        means, log_deviations = generator.posterior(features, groups)
        noise, samples = torch.randn(2, *means.shape, generator=rng).to(means.device)
        latents = generator.used(means + log_deviations.exp() * noise, groups)
        errors = generator.likelihood.fit(generator.decode(groups)(latents)[0], targets).errors
        loss = generator.latent_loss(latents, generator.used(samples, groups), groups)
        if generator.spec.kl:
            loss = loss + gaussian_divergence(means, log_deviations).mean()
        return errors.mean(), loss
