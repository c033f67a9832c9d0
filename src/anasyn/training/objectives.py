"""The loss of every method that trains one autoencoder per group."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.configs import Autoencoders
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import squared_error, threshold
from anasyn.generators.priors import gaussian_divergence
from anasyn.grouping.groups import Grouping
from anasyn.search.searcher import Pairs, Searcher
from anasyn.training.batches import Sampler, augment


class AutoencoderObjective:
    """Each group redraws its own images. Later on, it must also beat its rivals on them."""

    DISCRIMINATIVE_FROM = 0.5
    """The share of training before which decoders are too poor to be worth searching."""
    DISCRIMINATIVE_WEIGHT = 10.0
    TEMPERATURE = 2.0
    HARD_SHARE = 0.4
    """The share of a batch, that with the smallest margins in the bank, which is searched. It must
    reach past the images that the attack always breaks, to those that training can still save."""
    ATTACK_WEIGHT = 40.0
    BANK_BUDGET = 5000
    STEPS = 2

    def __init__(
        self, generator: Generator, config: Autoencoders, grouping: Grouping, sampler: Sampler
    ) -> None:
        self.generator, self.config = generator, config
        self.grouping, self.sampler = grouping, sampler

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        """One loss per update of a round. The bank is decoded once a round."""
        searcher = None
        if self.config.discriminative and progress >= self.DISCRIMINATIVE_FROM:
            bank = max(8, self.BANK_BUDGET // len(self.grouping))
            quick = replace(
                self.config, bank=bank, steps=self.STEPS, descent="newton", encoder=False
            )
            searcher = Searcher(self.generator.eval(), quick)
        while True:
            groups, tiles = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.config.augment, rng).flatten(1)
            self.generator.train()
            loss = self._generative(
                self._prepare(images).unflatten(0, tiles.shape[:2]), groups, rng
            )
            if searcher:
                self.generator.eval()
                owners = groups.repeat_interleave(tiles.shape[1])
                loss = loss + self._discriminative(searcher, images, owners)
            yield loss

    def _prepare(self, images: Tensor) -> Tensor:
        return threshold(images) if self.config.binary else images

    def _generative(self, images: Tensor, groups: Tensor, rng: torch.Generator) -> Tensor:
        generator, groups = self.generator, groups.to(images.device)
        assert generator.encoders
        means, log_deviations = generator.encoders(images, groups)
        noise, samples = torch.randn(2, *means.shape, generator=rng).to(means.device)
        latents = means + log_deviations.exp() * noise
        errors, _ = squared_error(generator.decoders.select(groups)(latents)[0], images)
        loss = errors.mean() / generator.prior_weight  # in nats, like every other term
        if self.config.kl:
            loss = loss + gaussian_divergence(means, log_deviations).mean()
        if generator.discriminator:
            # Each of these two terms reaches only its own player's weights.
            loss = loss + generator.discriminator.select(groups)(latents)[0].mean()
            loss = loss + generator.discriminator.loss(samples, latents, groups)
        return loss

    def _discriminative(self, searcher: Searcher, originals: Tensor, owners: Tensor) -> Tensor:
        """Cross-entropy between the searched energies of each image's group and its nearest rival.

        At a latent that minimises the energy, the gradient through the search is zero, so the
        search itself runs without gradients.
        """
        images = self._prepare(originals)
        rivals = self.grouping.rivals(owners).to(images.device)
        owners = owners.to(images.device)
        energies, starts = searcher.look_up(images)
        contenders = torch.stack([owners, energies.where(rivals, math.inf).argmin(dim=1)], dim=1)
        margins = energies.gather(1, contenders).diff()[:, 0]
        hard = margins.topk(math.ceil(self.HARD_SHARE * len(images)), largest=False).indices
        images, pairs = images[hard], Pairs.of(contenders[hard])
        with torch.no_grad():
            _, states = searcher.descend(images, pairs, starts[hard][pairs])
        energies, drawings = searcher.score(images, pairs, states)
        loss = self.DISCRIMINATIVE_WEIGHT * F.softplus(-self._margins(energies)).mean()
        if self.config.attack_radius:
            images, states = self._attack(searcher, originals[hard], pairs, states, drawings)
            # A bounded loss: many of these examples are lost for good, and chasing them costs more
            # robustness on the rest than it gains.
            margins = self._margins(searcher.score(images, pairs, states)[0])
            loss = loss + self.ATTACK_WEIGHT * torch.sigmoid(-margins).mean()
        return loss

    def _margins(self, energies: Tensor) -> Tensor:
        return energies.view(-1, 2).diff() / (self.TEMPERATURE * self.generator.prior_weight)

    @torch.no_grad()
    def _attack(
        self, searcher: Searcher, images: Tensor, pairs: Pairs, states: Tensor, drawings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Move each image from its own group's drawing towards its rival's, and search on."""
        direction = drawings.unflatten(0, (-1, 2)).diff(dim=1)[:, 0]
        if self.config.binary:  # a threshold is a defence in Linf, and none in L2
            direction = direction.sign()
        else:
            direction = F.normalize(direction * torch.where(direction > 0, images < 1, images > 0))
        images = self._prepare((images + self.config.attack_radius * direction).clamp(0, 1))
        return images, searcher.descend(images, pairs, states, warm_steps=self.STEPS)[1]
