"""Decoders, encoder and prior of all groups, and the energy that they define."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.data.images import Shape
from anasyn.generators.decoders import Decoders, PaperDecoders, TrunkDecoders
from anasyn.generators.encoders import LOG_DEVIATIONS, Encoders
from anasyn.generators.likelihoods import squared_error
from anasyn.generators.priors import Discriminator
from anasyn.seeds import stream


class Score(NamedTuple):
    """An energy, evaluated at some latents."""

    energies: Tensor
    drawings: Tensor
    gradient: Callable[[], Tensor]
    """Runs the backward pass to the latents, which a descent's last step does not need."""


Energy = Callable[[Tensor], Score]


class Generator(nn.Module):
    """The networks of an ABS-style model. For image x, group g and latent z, the energy is

        |x - G_g(z)|^2 + prior_weight (|z|^2 / 2 + the discriminator's loss at z),

    less whichever term is switched off. No term is negative.
    """

    NOISE_PAIRS = 2
    NUDGE = 0.25

    noise: Tensor

    def __init__(self, config: Autoencoders, groups: int, shape: Shape, seed: int = 0) -> None:
        super().__init__()
        assert config.latent_size and config.width and config.prior_weight, "resolved from the data"
        self.groups, self.shape = groups, shape
        self.latent_size, self.prior_weight = config.latent_size, config.prior_weight
        self.kl_weight = config.prior_weight * config.kl
        size, shared = config.latent_size, config.shared_encoder
        self.decoders: Decoders = (
            TrunkDecoders(groups, size, config.width, shape, stream(seed, "decoders"))
            if config.decoder == "trunk"
            else PaperDecoders(groups, size, shape, stream(seed, "decoders"))
        )
        self.encoders: Encoders | None = Encoders(
            groups, size, shape, stream(seed, "encoders"), shared=shared
        )
        self.discriminator = (
            Discriminator(groups, size, stream(seed, "discriminator"), shared=shared)
            if config.discriminator
            else None
        )
        signs = torch.randint(2, (self.NOISE_PAIRS, size), generator=stream(seed, "noise")) * 2 - 1
        self.register_buffer("noise", torch.cat([signs, -signs]).float())

    def energy(self, images: Tensor, groups: Tensor) -> Energy:
        """The energy of flat images (tiles, rows, pixels), as a function of their latents."""
        decode = self.decoders.select(groups)
        doubt = self.discriminator.select(groups) if self.discriminator else None

        def score(latents: Tensor) -> Score:
            drawings, backward = decode(latents)
            energies, residuals = squared_error(drawings, images)
            energies = energies.add(latents.square().sum(-1), alpha=self.kl_weight / 2)
            if doubt:
                cost, cost_gradient = doubt(latents)
                energies = energies.add(cost, alpha=self.prior_weight)

            def gradient() -> Tensor:
                slope = (2 * backward(residuals)).add(latents, alpha=self.kl_weight)
                return slope.add(cost_gradient(), alpha=self.prior_weight) if doubt else slope

            return Score(energies, drawings, gradient)

        return score

    def linearise(self, latents: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The drawings at `latents`, and tangents (tiles, rows, latent, pixels) by differences."""
        nudges = torch.eye(self.latent_size + 1, device=latents.device)[:, 1:] * self.NUDGE
        drawings, _ = self.decoders.select(groups)((latents[:, :, None] + nudges).flatten(1, 2))
        drawings = drawings.unflatten(1, (-1, self.latent_size + 1))
        return drawings[:, :, 0], (drawings[:, :, 1:] - drawings[:, :, :1]) / self.NUDGE

    def variational_energy(self, images: Tensor, groups: Tensor) -> Energy:
        """The mean energy under a Gaussian, as a function of its means and log deviations, joined.

        The noise is fixed, so the search is deterministic. It comes in opposite pairs of signs, for
        which the Gaussian term is exact: with the entropy added here it is the KL divergence.
        """
        draws = len(self.noise)
        energy = self.energy(images.repeat_interleave(draws, dim=1), groups)

        def average(values: Tensor) -> Tensor:
            return torch.unflatten(values, 1, (-1, draws)).mean(2)

        def score(states: Tensor) -> Score:
            means, unbounded = states.chunk(2, dim=-1)
            log_deviations = unbounded.clamp(*LOG_DEVIATIONS)
            offsets = log_deviations.exp()[:, :, None] * self.noise
            sampled = energy((means[:, :, None] + offsets).flatten(1, 2))
            entropy = self.kl_weight * (log_deviations + 0.5).sum(-1)

            def gradient() -> Tensor:
                slopes = sampled.gradient()
                spread = average(slopes * offsets.flatten(1, 2)) - self.kl_weight
                return torch.cat([average(slopes), spread * (log_deviations == unbounded)], dim=-1)

            return Score(average(sampled.energies) - entropy, average(sampled.drawings), gradient)

        return score
