"""The search: for any list of (image, group) pairs, pick a start and descend."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from anasyn.generators.generator import Energy, Generator
from anasyn.search.bank import Bank
from anasyn.search.descent import adam, quasi_newton
from anasyn.search.tiles import Pairs, bucketed, chunk_rows, map_tiles
from anasyn.specs import SearchSpec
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
    """About where the posteriors of a trained model lie."""
    CURVATURE_SAMPLES = 256
    """Latents, over all groups, at which the Gauss-Newton matrices are averaged."""

    generator: Generator
    inverse_curvature: Tensor

    @torch.no_grad()
    def __init__(self, generator: Generator, spec: SearchSpec) -> None:
        super().__init__()
        vars(self)["generator"] = generator  # not as a submodule: the pipeline owns its weights
        self.spec, self.bank = spec, Bank(generator, spec)
        self.state_size = generator.latent_size * (1 + spec.variances)
        self.draws = len(generator.noise) if spec.variances else 1
        """Drawings for each energy."""
        self.nominates = spec.encoder and generator.spec.selector_size > 0
        """Whether the encoder's guess at the class says where searches start."""
        self.stride = math.ceil(generator.groups / spec.linearised_groups)
        """So many groups in a row share one curvature."""
        self.register_buffer("inverse_curvature", self._inverse_curvature(), persistent=False)

    @torch.no_grad()
    def look_up(self, targets: Tensor) -> Found:
        """The bank's best entry for every group."""
        with full_precision(targets):
            energies, latents = self.bank.look_up(targets)
        return Found.unsearched(energies, self._states(latents))

    @torch.no_grad()
    def look_up_among(self, targets: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The bank's best energies and states for only each target's row of `groups`."""
        pairs = Pairs.of(groups)
        if groups.shape[1] == self.generator.groups:  # one product serves them all
            energies, states = (table[pairs] for table in self.look_up(targets)[:2])
        else:
            with full_precision(targets):
                energies, latents = self.bank.look_up_pairs(targets, pairs)
            states = self._states(latents)
        return energies.view(groups.shape), states.view(*groups.shape, -1)

    def nothing_found(self, targets: Tensor) -> Found:
        """The states are left unset: a large tree would spend its time clearing them."""
        energies = targets.new_zeros(len(targets), self.generator.groups)
        return Found.unsearched(energies, targets.new_empty(*energies.shape, self.state_size))

    def starts(self, targets: Tensor, pairs: Pairs) -> Tensor:
        """The bank's best entry for only these pairs."""
        with full_precision(targets):
            return self._states(self.bank.look_up_pairs(targets.detach(), pairs)[1])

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
        asks_encoder = self.spec.encoder and warm_steps is None
        guess = self.generator.encoder_starts(targets) if asks_encoder else None
        compiled = self.spec.compiled and warm_steps is None and not torch.is_grad_enabled()

        def search(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            tiles, rows = tile.shape
            if compiled:
                # Smaller batches take other kernels, and so would be compiled apart.
                kept = bucketed(tiles, 2, tile.device)
                groups, tile = groups[kept], tile[kept][:, bucketed(rows, 8, tile.device)]
            members = pairs.images[tile]
            guesses = guess(members, groups)[..., : self.state_size] if guess else None
            inputs = targets[members], groups, starts[tile], guesses
            if not compiled:
                return self._descend_tiles(*inputs, warm_steps)
            energies, states = _descend_compiled(self, *inputs)
            # A CUDA graph writes its next results over these.
            return energies[:tiles, :rows].clone(), states[:tiles, :rows].clone()

        energies, states = map_tiles(search, pairs.groups, self._rows(targets))
        if torch.is_autocast_enabled(targets.device.type):
            energies, _ = self.score(targets, pairs, states)
        return energies, states

    def guesses(self, targets: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The energy of the encoder's start for each pair, and that start."""
        guess = self.generator.encoder_starts(targets)
        assert guess

        def evaluate(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            states = guess(members := pairs.images[tile], groups)[..., : self.state_size]
            return self._energy(targets[members], groups)(states).energies, states

        with full_precision(targets):
            energies, states = map_tiles(evaluate, pairs.groups, self._rows(targets))
        return energies, states

    def try_encoder(self, targets: Tensor, pairs: Pairs, found: Found) -> None:
        """Put the encoder's start in `found` for those of these pairs where it beats the bank's."""
        energies, states = self.guesses(*pairs.among(targets))
        better = energies < found.energies[pairs]
        kept = pairs.only(better)
        found.energies[kept], found.states[kept] = energies[better], states[better]

    def try_nominees(self, targets: Tensor, found: Found) -> None:
        """The same for the classes that the encoder thinks likeliest, if it names any."""
        if self.nominates:
            logits = self.generator.class_logits(self.generator.features(targets))
            nominees = logits.topk(min(self.spec.nominees, logits.shape[1])).indices
            self.try_encoder(targets, Pairs.of(nominees), found)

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
        if self.spec.descent == "adam" and warm_steps is None:
            return adam(energy, states, energy(states), self.spec.steps)
        steps = self.spec.steps if warm_steps is None else warm_steps
        inverse = self.inverse_curvature[groups // self.stride, None]
        return quasi_newton(energy, states, energy(states), inverse, steps)

    def score(self, targets: Tensor, pairs: Pairs, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's energy and drawing at its state. Training differentiates through this."""

        def evaluate(groups: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
            return self._energy(targets[pairs.images[tile]], groups)(states[tile])[:2]

        with full_precision(targets):
            energies, drawings = map_tiles(evaluate, pairs.groups, self._rows(targets))
        return energies, drawings

    def _states(self, latents: Tensor) -> Tensor:
        if not self.spec.variances:
            return latents
        return torch.cat([latents, torch.full_like(latents, self.START_LOG_DEVIATION)], dim=-1)

    def _energy(self, targets: Tensor, groups: Tensor) -> Energy:
        if self.spec.variances:
            return self.generator.variational_energy(targets, groups)
        return self.generator.energy(targets, groups)

    def _rows(self, targets: Tensor) -> int:
        return chunk_rows(self.generator.likelihood.drawn.pixels * self.draws, targets.device)

    def _inverse_curvature(self) -> Tensor:
        """The inverse of 2 J'J + prior, with J'J averaged over a few bank latents."""
        groups, size = self.generator.groups, self.generator.latent_size
        centres = self.bank.latents[: max(2, self.CURVATURE_SAMPLES // groups)]
        identity = torch.eye(size, device=centres.device)
        at_once = max(1, chunk_rows(self.generator.shape.pixels, centres.device) // centres.numel())
        curvatures = []
        for some in torch.arange(0, groups, self.stride, device=centres.device).split(at_once):
            _, tangents = self.generator.linearise(centres.expand(len(some), -1, -1), some)
            curvatures.append(2 * (tangents @ tangents.mT).mean(1))
        damping = self.generator.prior_weight
        inverse: Tensor = torch.linalg.inv(torch.cat(curvatures) + damping * identity)
        if self.spec.variances:  # at its optimum, the KL term curves by 2 along a log deviation
            inverse = nn.functional.pad(inverse, (0, size, 0, size))
            inverse[:, size:, size:] = identity / (2 * damping)
        return inverse


def _descend_compiled(searcher: Searcher, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    """One graph serves a model. Left alone, torch would compile another for each grad mode and
    whenever two sizes happen to be equal, and give up after eight.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._dynamo.config.patch(recompile_limit=256),  # other models have graphs too
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        plain = [None if tensor is None else tensor.detach().clone() for tensor in inputs]
        return _compiled(searcher.inverse_curvature.device.type)(searcher, *plain, None)


@functools.cache
def _compiled(device_type: str) -> Callable[..., tuple[Tensor, Tensor]]:
    mode = "reduce-overhead" if device_type == "cuda" else None
    return torch.compile(Searcher._descend_tiles, dynamic=True, mode=mode)
