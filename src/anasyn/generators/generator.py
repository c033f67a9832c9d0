"""Decoders, encoder and prior of all groups, and the energy that they define."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.generators.decoders import Decode, Decoders, PaperDecoders, TrunkDecoders, trunk_grid
from anasyn.generators.encoders import Encoders
from anasyn.generators.likelihoods import make_likelihood
from anasyn.generators.members import Keys, Members
from anasyn.generators.priors import Cost, Discriminator, Penalty
from anasyn.generators.warps import Warp
from anasyn.seeds import stream
from anasyn.specs import NetworkSpec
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
    """The fewest opposite pairs of draws under which fitted variances do not follow one draw."""
    NUDGE = 0.25
    """Tangents are differences over this many deviations, which smooths out a decoder's kinks."""

    noise: Tensor
    mask: Tensor | None

    def __init__(
        self,
        spec: NetworkSpec,
        members: Sequence[Sequence[int]],
        shape: Shape,
        seed: int = 0,
        latent_sizes: list[int] | None = None,
    ) -> None:
        """`members` lists the classes that each decoder draws."""
        super().__init__()
        if spec.warp > spec.latent_size:
            raise AnasynError("warp may be at most latent_size.")
        self.group_sizes, classes = list(map(len, members)), 1 + max(map(max, members))
        groups, size = len(members), max(latent_sizes or [spec.latent_size])
        self.selector_size = spec.selector_size * (max(self.group_sizes) > 1)
        """The dimensions at a latent's end with which a group chooses among its classes."""
        self.spec, self.groups, self.shape = spec, groups, shape
        self.latent_size = size + self.selector_size
        self.prior_weight, self.kl_weight = spec.prior_weight, spec.prior_weight * spec.kl
        self.likelihood = make_likelihood(spec, shape)
        drawn, rng = self.likelihood.drawn, stream(seed, "decoders")
        self.keys = Keys(spec, classes, rng) if spec.selector_size else None
        self.decoders: Decoders
        if spec.decoder == "paper":
            self.decoders = PaperDecoders(spec, groups, size, drawn, rng)
        else:
            cells, templates = math.prod(trunk_grid(drawn, spec.patch)), None
            if self.keys and self.selector_size:
                templates = Members(spec, members, self.keys, cells)
            self.decoders = TrunkDecoders(spec, groups, size, drawn, rng, templates)
        self.drawing_cost = self.decoders.relative_cost * drawn.pixels
        self.warp = Warp(spec.warp, spec.warp_amount, drawn) if spec.warp else None
        self.encoders: Encoders | None = None
        if spec.has_encoder:
            self.encoders = Encoders(spec, groups, size, shape, stream(seed, "encoders"))
        self.discriminator: Discriminator | None = None
        if spec.discriminator:
            self.discriminator = Discriminator(spec, groups, size, stream(seed, "discriminator"))
        rng = stream(seed, "noise")
        with torch.device("cpu"):
            signs = 2 * torch.randint(2, (self.NOISE_PAIRS, self.latent_size), generator=rng) - 1
            self.register_buffer("noise", torch.cat([signs, -signs]).float())
            own = torch.arange(size) < torch.tensor(latent_sizes or [size] * groups)[:, None]
            chooses = torch.tensor(self.group_sizes)[:, None].gt(1).expand(-1, self.selector_size)
            mask = torch.cat([own, chooses], dim=1)[:, None]
            self.register_buffer("mask", None if mask.all() else mask, persistent=False)

    def start_from(self, images: Tensor) -> None:
        """Set, before training, the weights that a sample of the images or a formula can give."""
        self.decoders.start_at(self.likelihood.first_brightness(images))

    def finish_from(self, by_class: Iterable[Tensor]) -> None:
        """Set, after training, whatever follows from some flat images of each class."""

    def used(self, latents: Tensor, groups: Tensor) -> Tensor:
        """With zeros in the dimensions that each tile's group lacks."""
        return latents if self.mask is None else latents * self.mask[groups]

    def features(self, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """The encoder's view of tiles of targets or, if it is shared, of (images, pixels)."""
        assert self.encoders
        if groups is None:
            return self.encoders.features(targets[None], targets.new_zeros(1).long())[0].float()
        return self.encoders.features(targets, groups)

    def posterior(self, features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log standard deviations of the latents of tiles of features."""
        assert self.encoders
        means, log_deviations = self.encoders.posterior(features, groups)
        if self.selector_size:
            means = torch.cat([means, features @ self.encoders.selector], dim=-1)
            least = self.spec.min_log_deviation
            log_deviations = F.pad(log_deviations, (0, self.selector_size), value=least)
        return self.used(means, groups), self.used(log_deviations, groups)

    def class_logits(self, features: Tensor) -> Tensor:
        """(..., classes): the encoder's own guess, if it has a selector."""
        assert self.encoders and self.keys
        return features @ self.encoders.selector @ self.keys.forward().T

    def start(self, features: Tensor, groups: Tensor) -> Tensor:
        """The encoder's start for a search: means and log deviations, joined."""
        return torch.cat(self.posterior(features, groups), dim=-1).float()

    def encoder_starts(self, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
        """From tiles of rows of `targets`, and their groups, to their starts."""
        if not self.spec.shared_encoder:
            return lambda rows, groups: self.start(self.features(targets[rows], groups), groups)
        features = self.features(targets)
        return lambda rows, groups: self.start(features[rows], groups)

    def latent_loss(self, latents: Tensor, samples: Tensor, groups: Tensor) -> Tensor | float:
        """The adversarial game. Each of its two terms reaches only its own player's weights."""
        if not self.discriminator:
            return 0.0
        fooling = self.discriminator.select(groups)(latents)[0].mean()
        return fooling + self.discriminator.loss(samples, latents, groups)

    def decode(self, groups: Tensor) -> Decode:
        decode = self.decoders.select(groups)
        return self.warp.after(decode) if self.warp else decode

    def penalty(self, groups: Tensor) -> Penalty:
        """What a latent costs, in units of energy."""
        adversarial = self.discriminator.select(groups) if self.discriminator else None

        def cost(latents: Tensor) -> Cost:
            gaussian = self.kl_weight / 2 * dot(latents, latents)
            if not adversarial:
                return gaussian, lambda: self.kl_weight * latents
            loss, gradient = adversarial(latents)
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
        draws, low, high = len(self.noise), self.spec.min_log_deviation, self.spec.max_log_deviation
        energy = self.energy(targets.repeat_interleave(draws, dim=1), groups)

        def average(values: Tensor) -> Tensor:
            return torch.unflatten(values, 1, (-1, draws)).mean(2)

        def score(states: Tensor) -> Score:
            means, unbounded = states.chunk(2, dim=-1)
            log_deviations = unbounded.clamp(low, high)
            offsets = log_deviations.exp()[:, :, None] * self.noise
            sampled = energy((means[:, :, None] + offsets).flatten(1, 2))
            entropy = self.kl_weight * self.used(log_deviations + 0.5, groups).sum(-1)

            def gradient() -> Tensor:
                slopes = sampled.gradient()
                spread = self.used(average(slopes * offsets.flatten(1, 2)) - self.kl_weight, groups)
                return torch.cat([average(slopes), spread * (log_deviations == unbounded)], dim=-1)

            return Score(average(sampled.energies) - entropy, average(sampled.drawings), gradient)

        return score
