"""The search: for any list of (image, group) pairs, pick a start and descend."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.generators.generator import Energy, Generator
from anasyn.search.bank import Bank, check_bank_fits
from anasyn.search.descent import adam, quasi_newton
from anasyn.search.tiles import Pairs, bucketed, chunk_rows, map_tiles
from anasyn.tensors import full_precision


class Found(NamedTuple):
    """The best that is known so far. Tables are (targets, groups, ...)."""

    energies: Tensor
    states: Tensor
    searched: Tensor
    """True where an entry is the end of a descent."""
    searches: Tensor
    """(targets,): the descents that were run."""

    @classmethod
    def unsearched(cls, energies: Tensor, states: Tensor) -> Self:
        searched = torch.zeros_like(energies, dtype=torch.bool)
        return cls(energies, states, searched, searched.sum(1))

    def record(self, pairs: Pairs, energies: Tensor, states: Tensor) -> Self:
        """Enter the results of these pairs' descents, in place."""
        self.energies[pairs], self.states[pairs] = energies, states.detach()
        self.searched[pairs] = True
        self.searches.index_add_(0, pairs.images, torch.ones_like(pairs.images))
        return self


class Searcher(nn.Module):
    """A generator with its bank. Targets are flat, and a *state* is a latent, followed by its log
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
    def look_up(self, targets: Tensor) -> Found:
        """The bank's best entry for every group."""
        with full_precision(targets):
            energies, latents = self.bank.look_up(targets)
        return Found.unsearched(energies, self._states(latents))

    def nothing_found(self, targets: Tensor) -> Found:
        latents = targets.new_zeros(len(targets), self.generator.groups, self.generator.latent_size)
        return Found.unsearched(latents[..., 0].clone(), self._states(latents))

    def starts(self, targets: Tensor, pairs: Pairs) -> Tensor:
        """The bank's best entry for only these pairs."""
        with full_precision(targets):
            return self._states(self.bank.look_up_pairs(targets.detach(), pairs))

    def search(self, targets: Tensor, pairs: Pairs, found: Found | None = None) -> Found:
        """Look up and descend for only these pairs, and add them to `found`."""
        found = found or self.nothing_found(targets)
        return found.record(pairs, *self.descend(targets, pairs, self.starts(targets, pairs)))

    def descend(
        self, targets: Tensor, pairs: Pairs, starts: Tensor, *, warm_steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each pair's lowest energy, and the state that has it.

        `warm_steps` is for starts that were the optimum of a similar image: it takes that many
        quasi-Newton steps, and does not ask the encoder. Call this under `no_grad`, unless the
        gradient through the unrolled descent is what you want. Under autocast only the steps are
        taken in reduced precision, and the energies returned are exact.
        """
        guess = self._guesser(targets) if self.config.encoder and warm_steps is None else None
        compiled = self.config.compiled and not torch.is_grad_enabled()
        descent = _compiled(targets.device.type) if compiled else Searcher._descend_tiles

        def search(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            tiles, rows = tile.shape
            if compiled:
                kept = bucketed(tiles, tile.device)
                groups, tile = groups[kept], tile[kept][:, bucketed(rows, tile.device)]
            members = pairs.images[tile]
            some, guesses = targets[members], guess(members, groups) if guess else None
            energies, states = descent(self, some, groups, starts[tile], guesses, warm_steps)
            # A CUDA graph writes its next results over these.
            return energies[:tiles, :rows].clone(), states[:tiles, :rows].clone()

        energies, states = map_tiles(search, pairs.groups, self._rows(targets))
        if torch.is_autocast_enabled(targets.device.type):
            energies, _ = self.score(targets, pairs, states)
        return energies, states

    def try_encoder(self, targets: Tensor, pairs: Pairs, found: Found) -> None:
        """Put the encoder's start in `found` for those of these pairs where it beats the bank's."""
        guess = self._guesser(targets)

        def evaluate(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            states = guess(members := pairs.images[tile], groups)
            return self._energy(targets[members], groups)(states).energies, states

        with full_precision(targets):
            energies, states = map_tiles(evaluate, pairs.groups, self._rows(targets))
        better = energies < found.energies[pairs]
        kept = Pairs(pairs.images[better], pairs.groups[better])
        found.energies[kept], found.states[kept] = energies[better], states[better]

    def _guesser(self, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The encoder's states for tiles of targets' numbers. A shared body runs only once."""
        encoders, size = self.generator.encoders, self.inverse_curvature.shape[1]
        assert encoders
        none = torch.zeros(1, dtype=torch.long, device=targets.device)
        shared = encoders.features(targets[None], none)[0].float() if encoders.shared else None

        def guess(members: Tensor, groups: Tensor) -> Tensor:
            seen = (
                encoders.features(targets[members], groups) if shared is None else shared[members]
            )
            return torch.cat(encoders.posterior(seen, groups), dim=-1)[..., :size].float()

        return guess

    def _descend_tiles(
        self,
        targets: Tensor,
        groups: Tensor,
        states: Tensor,
        guesses: Tensor | None,
        warm_steps: int | None,
    ) -> tuple[Tensor, Tensor]:
        """The hot loop. Nothing in it depends on a value, so the host never waits for a GPU."""
        energy = self._energy(targets, groups)
        if guesses is not None:
            better = energy(guesses).energies < energy(states).energies
            states = torch.where(better[..., None], guesses, states)
        if self.config.descent == "adam" and warm_steps is None:
            return adam(energy, states, energy(states), self.config.steps)
        steps = self.config.steps if warm_steps is None else warm_steps
        inverse = self.inverse_curvature[groups, None]
        return quasi_newton(energy, states, energy(states), inverse, steps)

    def score(self, targets: Tensor, pairs: Pairs, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's energy and drawing at its state. Training differentiates through this."""

        def evaluate(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            return self._energy(targets[pairs.images[tile]], groups)(states[tile])[:2]

        with full_precision(targets):
            energies, drawings = map_tiles(evaluate, pairs.groups, self._rows(targets))
        return energies, drawings

    def _states(self, latents: Tensor) -> Tensor:
        if not self.config.variances:
            return latents
        return torch.cat([latents, torch.full_like(latents, self.START_LOG_DEVIATION)], dim=-1)

    def _energy(self, targets: Tensor, groups: Tensor) -> Energy:
        if self.config.variances:
            return self.generator.variational_energy(targets, groups)
        return self.generator.energy(targets, groups)

    def _rows(self, targets: Tensor) -> int:
        draws = len(self.generator.noise) if self.config.variances else 1
        return chunk_rows(self.generator.likelihood.drawn.pixels * draws, targets.device)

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


@functools.cache
def _compiled(device_type: str) -> Callable[..., tuple[Tensor, Tensor]]:
    mode = "reduce-overhead" if device_type == "cuda" else None
    return torch.compile(Searcher._descend_tiles, dynamic=True, mode=mode)
