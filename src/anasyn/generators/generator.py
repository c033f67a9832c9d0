"""Decoders, encoder and prior of all groups, and the energy that they define."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.data.images import Shape
from anasyn.generators.decoders import Decode, Decoders, PaperDecoders, TrunkDecoders
from anasyn.generators.encoders import LOG_DEVIATIONS, Encoders
from anasyn.generators.likelihoods import FreeGain, choose_likelihood
from anasyn.generators.priors import Cost, Discriminator, Penalty
from anasyn.generators.warps import Warp
from anasyn.seeds import stream
from anasyn.tensors import dot


class Score(NamedTuple):
    """An energy, evaluated at some latents."""

    energies: Tensor
    drawings: Tensor
    gradient: Callable[[], Tensor]
    """Runs the backward pass to the latents, which a descent's last step does not need."""


Energy = Callable[[Tensor], Score]


class Generator(nn.Module):
    """The networks of an ABS-style model. For target x, group g and latent z, the energy is

        |x - G_g(z)|^2 + prior_weight (|z|^2 / 2 + the discriminator's loss at z),

    less whichever term is switched off. No term is negative. With `latent_sizes`, each group uses
    only that many of a latent's dimensions, and the rest change nothing.
    """

    NOISE_PAIRS = 2
    MOST_HEADS = 50
    """Under a warp, dimensions mean the same for all groups, and more than this share one head."""
    NUDGE = 0.25

    noise: Tensor
    mask: Tensor | None

    def __init__(
        self,
        config: Autoencoders,
        groups: int,
        shape: Shape,
        seed: int = 0,
        latent_sizes: Tensor | None = None,
    ) -> None:
        super().__init__()
        assert config.latent_size and config.width and config.prior_weight, "resolved from the data"
        size = config.latent_size if latent_sizes is None else int(latent_sizes.max())
        self.groups, self.shape = groups, shape
        self.latent_size, self.prior_weight = size, config.prior_weight
        self.kl_weight = config.prior_weight * config.kl
        self.likelihood = choose_likelihood(config.likelihood, shape, binary=config.binary)
        drawn, shared = self.likelihood.drawn, config.shared_encoder
        self.decoders: Decoders = (
            TrunkDecoders(
                groups,
                size,
                config.width,
                drawn,
                stream(seed, "decoders"),
                warped=bool(config.warp),
            )
            if config.decoder == "trunk"
            else PaperDecoders(groups, size, drawn, stream(seed, "decoders"))
        )
        self.warp = Warp(config.warp, drawn) if config.warp else None
        self.encoders: Encoders | None = Encoders(
            groups,
            size,
            shape,
            stream(seed, "encoders"),
            shared=shared,
            signless=isinstance(self.likelihood, FreeGain),
            one_head=bool(config.warp) and groups > self.MOST_HEADS,
        )
        self.discriminator = (
            Discriminator(groups, size, stream(seed, "discriminator"), shared=shared)
            if config.discriminator
            else None
        )
        signs = torch.randint(2, (self.NOISE_PAIRS, size), generator=stream(seed, "noise")) * 2 - 1
        self.register_buffer("noise", torch.cat([signs, -signs]).float())
        mask = None if latent_sizes is None else torch.arange(size) < latent_sizes[:, None, None]
        self.register_buffer("mask", mask, persistent=False)

    def used(self, latents: Tensor, groups: Tensor) -> Tensor:
        """With zeros in the dimensions that each tile's group lacks."""
        return latents if self.mask is None else latents * self.mask[groups]

    def encode(self, targets: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log standard deviations of the targets' latents."""
        assert self.encoders
        means, log_deviations = self.encoders(targets, groups)
        return self.used(means, groups), self.used(log_deviations, groups)

    def decode(self, groups: Tensor) -> Decode:
        decode = self.decoders.select(groups)
        return self.warp.after(decode) if self.warp else decode

    def penalty(self, groups: Tensor) -> Penalty:
        """What a latent costs, in units of energy."""
        doubt = self.discriminator.select(groups) if self.discriminator else None

        def cost(latents: Tensor) -> Cost:
            gaussian = self.kl_weight / 2 * dot(latents, latents)
            if not doubt:
                return gaussian, lambda: self.kl_weight * latents
            loss, gradient = doubt(latents)
            return (
                gaussian.add(loss, alpha=self.prior_weight),
                lambda: (self.kl_weight * latents).add(gradient(), alpha=self.prior_weight),
            )

        return cost

    def energy(self, targets: Tensor, groups: Tensor) -> Energy:
        """The energy of targets (tiles, rows, pixels), as a function of their latents."""
        decode, penalty = self.decode(groups), self.penalty(groups)

        def score(latents: Tensor) -> Score:
            latents = self.used(latents, groups)
            drawings, backward = decode(latents)
            fit = self.likelihood.fit(drawings, targets)
            cost, cost_gradient = penalty(latents)

            def gradient() -> Tensor:
                return self.used(cost_gradient().add(backward(fit.slopes), alpha=2), groups)

            return Score(fit.errors + cost, fit.drawings, gradient)

        return score

    def draw(self, latents: Tensor, groups: Tensor) -> Tensor:
        """What the groups draw, with no target to fit."""
        return self.likelihood.standard(self.decode(groups)(self.used(latents, groups))[0])

    def linearise(self, latents: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The drawings at `latents`, and tangents (tiles, rows, latent, pixels) by differences."""
        nudges = torch.eye(self.latent_size + 1, device=latents.device)[:, 1:] * self.NUDGE
        drawings = self.draw((latents[:, :, None] + nudges).flatten(1, 2), groups)
        drawings = drawings.unflatten(1, (-1, self.latent_size + 1))
        return drawings[:, :, 0], (drawings[:, :, 1:] - drawings[:, :, :1]) / self.NUDGE

    def variational_energy(self, targets: Tensor, groups: Tensor) -> Energy:
        """The mean energy under a Gaussian, as a function of its means and log deviations, joined.

        The noise is fixed, so the search is deterministic. It comes in opposite pairs of signs, for
        which the Gaussian term is exact: with the entropy added here it is the KL divergence.
        """
        draws = len(self.noise)
        energy = self.energy(targets.repeat_interleave(draws, dim=1), groups)

        def average(values: Tensor) -> Tensor:
            return torch.unflatten(values, 1, (-1, draws)).mean(2)

        def score(states: Tensor) -> Score:
            means, unbounded = states.chunk(2, dim=-1)
            log_deviations = unbounded.clamp(*LOG_DEVIATIONS)
            offsets = log_deviations.exp()[:, :, None] * self.noise
            sampled = energy((means[:, :, None] + offsets).flatten(1, 2))
            entropy = self.kl_weight * self.used(log_deviations + 0.5, groups).sum(-1)

            def gradient() -> Tensor:
                slopes = sampled.gradient()
                spread = self.used(average(slopes * offsets.flatten(1, 2)) - self.kl_weight, groups)
                return torch.cat([average(slopes), spread * (log_deviations == unbounded)], dim=-1)

            return Score(average(sampled.energies) - entropy, average(sampled.drawings), gradient)

        return score
