"""The bank: prior samples, decoded once, among which one matrix product finds each start."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.search.tiles import Pairs, chunk_rows, map_tiles
from anasyn.seeds import stream
from anasyn.specs import SearchSpec


class Bank(nn.Module):
    """Latents, and what each group draws from them.

    Drawings are kept as coordinates in their own principal subspace, with their exact lengths. A
    look-up then misses only the product of what target and drawing have outside that subspace.
    An exact bank keeps them whole.
    """

    SUBSPACE_SAMPLES = 1024
    """Drawings that choose the subspace: 16 for each of its dimensions."""
    SCORES_AT_ONCE = 1_000_000
    """On a CPU, so that they stay in the cache."""
    MAX_BYTES = 3_000_000_000

    latents: Tensor
    """(entries, latent)."""
    centre: Tensor
    basis: Tensor | None
    keys: Tensor
    """(groups, entries, dimensions)."""
    offsets: Tensor
    """(groups, entries): the part of an energy that does not depend on the target."""

    def __init__(self, generator: Generator, spec: SearchSpec) -> None:
        super().__init__()
        check_bank_fits(spec, generator.groups, generator.shape, generator.latent_size)
        self.likelihood = generator.likelihood
        drawn = math.ceil(spec.bank / spec.bank_kept_share)
        samples = torch.randn(drawn, generator.latent_size, generator=stream("bank"))
        likeliest = samples.norm(dim=1).argsort()[: spec.bank].sort().values
        latents = samples[likeliest].to(generator.noise.device)

        few = latents[: math.ceil(self.SUBSPACE_SAMPLES / generator.groups)]
        drawings = torch.cat([drawings for drawings, _ in _draw_all(generator, few)])
        centre = self.likelihood.bank_centre(drawings)
        whole = spec.exact_bank or len(centre) <= spec.bank_dimensions
        basis = None if whole else _leading_subspace(drawings - centre, spec.bank_dimensions)
        for name, tensor in {"latents": latents, "centre": centre, "basis": basis}.items():
            self.register_buffer(name, tensor, persistent=False)

        keys, offsets = [], []
        for drawings, costs in _draw_all(generator, latents):
            keys.append(self._project(centred := drawings - centre))
            offsets.append(self.likelihood.bank_offsets(centred, costs))
        shape = generator.groups, spec.bank
        self.register_buffer("keys", torch.cat(keys).unflatten(0, shape), persistent=False)
        self.register_buffer("offsets", torch.cat(offsets).view(shape), persistent=False)

    def look_up(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's lowest energy (targets, groups), and the latent that has it."""
        centred, score = self._centred(targets), self.likelihood.bank_scores
        keys, offsets = self.keys.flatten(0, 1)[None], self.offsets.view(1, -1)
        best = [
            score(some[None], keys, offsets).view(-1, *self.offsets.shape).min(dim=2)
            for some in self._project(centred).split(self._at_once(offsets.numel()))
        ]
        scores, entries = (torch.cat(parts) for parts in zip(*best, strict=True))
        return scores + self.likelihood.bank_target_errors(centred)[:, None], self.latents[entries]

    def look_up_pairs(self, targets: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The same for each pair, at a cost that does not depend on the number of groups."""
        queries, score = (
            self._project(centred := self._centred(targets)),
            self.likelihood.bank_scores,
        )

        def best(groups: Tensor, tile: Tensor) -> tuple[Tensor, ...]:
            scores = score(queries[pairs.images[tile]], self.keys[groups], self.offsets[groups])
            return tuple(scores.min(dim=2))

        scores, entries = map_tiles(best, pairs.groups, self._at_once(len(self.latents)))
        errors = self.likelihood.bank_target_errors(centred)[pairs.images]
        return scores + errors, self.latents[entries]

    def _at_once(self, entries: int) -> int:
        budget = self.SCORES_AT_ONCE * (1 if self.keys.device.type == "cpu" else 200)
        return max(16, budget // (entries * self.likelihood.planes))

    def _centred(self, targets: Tensor) -> Tensor:
        return torch.unflatten(targets, 1, (self.likelihood.planes, -1)) - self.centre

    def _project(self, centred: Tensor) -> Tensor:
        return centred if self.basis is None else centred @ self.basis


def largest_bank(spec: SearchSpec, groups: int, shape: Shape, latent_size: int) -> int:
    width = shape.pixels if spec.exact_bank else min(shape.pixels, spec.bank_dimensions)
    return Bank.MAX_BYTES // (4 * max(width * groups, latent_size))


def check_bank_fits(spec: SearchSpec, groups: int, shape: Shape, latent_size: int) -> None:
    if spec.bank > (most := largest_bank(spec, groups, shape, latent_size)):
        raise AnasynError(
            f"A bank of {spec.bank:,} for each of {groups:,} decoders is past the limit of "
            f"{Bank.MAX_BYTES / 1e9:g} GB. Set bank to at most {most:,}."
        )


def _leading_subspace(centred: Tensor, count: int) -> Tensor:
    """(pixels, count), by subspace iteration.

    A bank is rebuilt on every load, so this must give the same axes in every release. A library's
    randomised PCA does not promise that.
    """
    axes = torch.randn(centred.shape[1], count, generator=stream("axes")).to(centred.device)
    for _ in range(3):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    return axes


def _draw_all(generator: Generator, latents: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Every group's drawings of the same latents, and the latents' costs, in group order."""
    rows = chunk_rows(generator.likelihood.drawn.pixels, latents.device)
    every_group = torch.arange(generator.groups, device=latents.device)
    for groups in every_group.split(max(1, rows // len(latents))):
        penalty = generator.penalty(groups)
        for part in latents.split(rows):
            tiles = generator.used(part.expand(len(groups), -1, -1), groups)
            yield generator.draw(tiles, groups).flatten(0, 1), penalty(tiles)[0].flatten()
