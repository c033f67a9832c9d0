"""The search: for any list of (image, group) pairs, pick a start and descend."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.generators.generator import Energy, Generator
from anasyn.search.bank import Bank, check_bank_fits
from anasyn.search.descent import adam, quasi_newton
from anasyn.search.tiles import chunk_rows, map_tiles


class Pairs(NamedTuple):
    """Searches to run: image `images[i]` against group `groups[i]`."""

    images: Tensor
    groups: Tensor

    @classmethod
    def of(cls, groups: Tensor) -> "Pairs":
        """Each image against the groups in its row of `groups` (images, count)."""
        images = torch.arange(len(groups), device=groups.device)
        return cls(images.repeat_interleave(groups.shape[1]), groups.flatten())


class Searcher(nn.Module):
    """A generator with its bank. Images are flat, and a *state* is a latent, followed by its log
    standard deviations if the search fits variances.
    """

    START_LOG_DEVIATION = -1.5
    CURVATURE_SAMPLES = 256
    """Latents, over all groups, at which the Gauss-Newton matrices are averaged."""

    inverse_curvature: Tensor

    @torch.no_grad()
    def __init__(self, generator: Generator, config: Autoencoders) -> None:
        super().__init__()
        assert config.bank, "sizes are resolved before anything is built"
        check_bank_fits(config, generator.groups, generator.shape)
        self.generator, self.config = generator, config
        self.bank = Bank(generator, config.bank, exact=config.exact_bank)
        self.register_buffer("inverse_curvature", self._inverse_curvature(), persistent=False)

    @torch.no_grad()
    def look_up(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The bank's energies (images, groups) and states (images, groups, state)."""
        energies, states = self.bank.look_up(images)
        if self.config.variances:
            states = torch.cat([states, torch.full_like(states, self.START_LOG_DEVIATION)], dim=-1)
        return energies, states

    def descend(
        self, images: Tensor, pairs: Pairs, starts: Tensor, *, warm_steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each pair's lowest energy, and the state that has it.

        `warm_steps` is for starts that were the optimum of a similar image: it takes that many
        quasi-Newton steps, and does not ask the encoder. Call this under `no_grad`, unless the
        gradient through the unrolled descent is what you want.
        """
        config = self.config
        encoders = self.generator.encoders if config.encoder and warm_steps is None else None
        features = None
        if encoders and encoders.shared:
            features = encoders.features(images[None], pairs.groups[:1])[0]

        def search(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            members = pairs.images[tile]
            targets, states = images[members], starts[tile]
            energy = self._energy(targets, groups)
            if encoders:
                seen = encoders.features(targets, groups) if features is None else features[members]
                guesses = torch.cat(encoders.posterior(seen, groups), dim=-1)[
                    ..., : states.shape[2]
                ]
                better = energy(guesses).energies < energy(states).energies
                states = torch.where(better[..., None], guesses, states)
            if config.descent == "adam" and warm_steps is None:
                return adam(energy, states, energy(states), config.steps)
            steps = config.steps if warm_steps is None else warm_steps
            inverse = self.inverse_curvature[groups, None]
            return quasi_newton(energy, states, energy(states), inverse, steps)

        energies, states = map_tiles(search, pairs.groups, self._rows(images))
        return energies, states

    def score(self, images: Tensor, pairs: Pairs, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's energy and drawing at its state. Training differentiates through this."""

        def evaluate(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            return self._energy(images[pairs.images[tile]], groups)(states[tile])[:2]

        energies, drawings = map_tiles(evaluate, pairs.groups, self._rows(images))
        return energies, drawings

    def _energy(self, images: Tensor, groups: Tensor) -> Energy:
        if self.config.variances:
            return self.generator.variational_energy(images, groups)
        return self.generator.energy(images, groups)

    def _rows(self, images: Tensor) -> int:
        draws = len(self.generator.noise) if self.config.variances else 1
        return chunk_rows(images.shape[1] * draws, images.device)

    def _inverse_curvature(self) -> Tensor:
        """Per group, the inverse of 2 J'J + prior, with J'J averaged over a few bank latents."""
        groups, size = self.generator.groups, self.generator.latent_size
        centres = self.bank.latents[: max(2, self.CURVATURE_SAMPLES // groups)]
        identity = torch.eye(size, device=centres.device)
        at_once = max(1, chunk_rows(self.generator.shape.pixels, centres.device) // centres.numel())
        curvatures = []
        for some in torch.arange(groups, device=centres.device).split(at_once):
            _, tangents = self.generator.linearise(centres.expand(len(some), -1, -1), some)
            curvatures.append(2 * (tangents @ tangents.mT).mean(1))
        damping = self.generator.prior_weight
        inverse: Tensor = torch.linalg.inv(torch.cat(curvatures) + damping * identity)
        if self.config.variances:  # at its optimum, the KL term curves by 2 along a log deviation
            inverse = nn.functional.pad(inverse, (0, size, 0, size))
            inverse[:, size:, size:] = identity / (2 * damping)
        return inverse
