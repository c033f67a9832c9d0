"""The loss of every method that trains one autoencoder per group."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.configs import Autoencoders
from anasyn.generators.generator import Generator
from anasyn.generators.priors import gaussian_divergence
from anasyn.grouping.groups import Grouping
from anasyn.search.searcher import Searcher
from anasyn.search.tiles import Pairs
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

    @property
    def encoder_starts(self) -> bool:
        """So small a bank cannot cover a warp, and the search then needs the encoder's start."""
        return bool(self.config.warp)

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        """One loss per update of a round. The bank is decoded once a round."""
        searcher = None
        if self.config.discriminative and progress >= self.DISCRIMINATIVE_FROM:
            bank = max(8, self.BANK_BUDGET // len(self.grouping))
            quick = replace(
                self.config,
                bank=bank,
                steps=self.STEPS,
                descent="newton",
                encoder=self.encoder_starts,
                compiled=False,
            )
            searcher = Searcher(self.generator.eval(), quick)
        while True:
            groups, tiles = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.config.augment or 0, rng).flatten(1)
            groups, targets = groups.to(images.device), self.generator.likelihood.targets(images)
            self.generator.train()
            loss = self._generative(targets.unflatten(0, tiles.shape[:2]), groups, rng)
            if searcher:
                self.generator.eval()
                owners = groups.repeat_interleave(tiles.shape[1])
                loss = loss + self._discriminative(searcher, images, targets, owners)
            yield loss

    def _generative(self, targets: Tensor, groups: Tensor, rng: torch.Generator) -> Tensor:
        generator = self.generator
        means, log_deviations = generator.encode(targets, groups)
        noise, samples = torch.randn(2, *means.shape, generator=rng).to(means.device)
        latents = generator.used(means + log_deviations.exp() * noise, groups)
        errors = generator.likelihood.fit(generator.decode(groups)(latents)[0], targets).errors
        loss = errors.mean() / generator.prior_weight  # in nats, like every other term
        if self.config.kl:
            loss = loss + gaussian_divergence(means, log_deviations).mean()
        return loss + self._on_latents(latents, generator.used(samples, groups), groups)

    def _on_latents(self, latents: Tensor, samples: Tensor, groups: Tensor) -> Tensor | float:
        """The adversarial game. Each of its two terms reaches only its own player's weights."""
        discriminator = self.generator.discriminator
        if not discriminator:
            return 0.0
        fooling = discriminator.select(groups)(latents)[0].mean()
        return fooling + discriminator.loss(samples, latents, groups)

    def _discriminative(
        self, searcher: Searcher, images: Tensor, targets: Tensor, owners: Tensor
    ) -> Tensor:
        """Cross-entropy between the searched energies of each image's group and its nearest rival.

        At a latent that minimises the energy, the gradient through the search is zero, so the
        search itself runs without gradients.
        """
        rivals = self.grouping.rivals(owners.cpu()).to(images.device)
        energies, starts, *_ = searcher.look_up(targets)
        contenders = torch.stack([owners, energies.where(rivals, math.inf).argmin(dim=1)], dim=1)
        margins = energies.gather(1, contenders).diff()[:, 0]
        hard = margins.topk(math.ceil(self.HARD_SHARE * len(images)), largest=False).indices
        targets, pairs = targets[hard], Pairs.of(contenders[hard])
        with torch.no_grad():
            _, states = searcher.descend(targets, pairs, starts[hard[pairs.images], pairs.groups])
        energies, drawings = searcher.score(targets, pairs, states)
        loss = self.DISCRIMINATIVE_WEIGHT * F.softplus(-self._margins(energies)).mean()
        if self.config.attack_radius:
            targets = self._attacked(images[hard], drawings.detach())
            with torch.no_grad():
                _, states = searcher.descend(targets, pairs, states, warm_steps=self.STEPS)
            # A bounded loss: many of these examples are lost for good, and chasing them costs more
            # robustness on the rest than it gains.
            margins = self._margins(searcher.score(targets, pairs, states)[0])
            loss = loss + self.ATTACK_WEIGHT * torch.sigmoid(-margins).mean()
        return loss

    def _margins(self, energies: Tensor) -> Tensor:
        return energies.view(-1, 2).diff() / (self.TEMPERATURE * self.generator.prior_weight)

    def _attacked(self, images: Tensor, drawings: Tensor) -> Tensor:
        """The targets of images moved from their own group's drawing towards their rival's."""
        targets = self.generator.likelihood.targets
        towards = drawings.unflatten(0, (-1, 2)).diff(dim=1)[:, 0]
        (direction,) = torch.func.vjp(targets, images)[1](towards)
        if self.config.binary:  # a threshold is a defence in Linf, and none in L2
            direction = direction.sign()
        else:
            direction = F.normalize(direction * torch.where(direction > 0, images < 1, images > 0))
        return targets((images + self.config.attack_radius * direction).clamp(0, 1))
