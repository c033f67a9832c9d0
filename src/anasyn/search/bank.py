"""The bank: prior samples, decoded once, among which one matrix product finds each start."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.search.tiles import Pairs, chunk_rows, map_tiles
from anasyn.seeds import stream
from anasyn.specs import SearchSpec
from anasyn.tensors import all_dots


class Bank(nn.Module):
    """Latents, and what each group draws from them.

    Drawings are kept as coordinates in their own principal subspace, with their exact lengths. A
    look-up then misses only the product of what target and drawing have outside that subspace.
    An exact bank keeps them whole. A group of many classes has more entries than a group of few.
    """

    SUBSPACE_SAMPLES = 1024
    """Drawings that choose the subspace: 16 for each of its dimensions."""
    SCORES_AT_ONCE = 1_000_000
    """On a CPU, so that they stay in the cache."""
    MAX_BYTES = 3_000_000_000

    latents: Tensor
    """(entries of the largest bank, latent). Each group has the first so many."""
    sizes: Tensor
    firsts: Tensor
    """(groups,): how many entries each group has, and where they start among all."""
    centre: Tensor
    basis: Tensor | None
    keys: Tensor
    """(all entries, dimensions)."""
    offsets: Tensor
    """(all entries,): the part of an energy that does not depend on the target."""

    def __init__(self, generator: Generator, spec: SearchSpec) -> None:
        super().__init__()
        check_bank_fits(generator, spec)
        self.likelihood = generator.likelihood
        sizes = torch.tensor(
            [round(spec.bank * n**spec.bank_growth) for n in generator.group_sizes]
        )
        most, device = int(sizes.max()), generator.noise.device
        drawn = math.ceil(most / spec.bank_kept_share)
        samples = torch.randn(drawn, generator.latent_size, generator=stream("bank"))
        likeliest = samples.norm(dim=1).argsort()[:most].sort().values
        latents = samples[likeliest].to(device)

        few = latents[: math.ceil(self.SUBSPACE_SAMPLES / generator.groups)]
        order = sizes.argsort(stable=True)  # entries are stored size by size
        drawings = torch.cat([drawings for drawings, _ in _draw(generator, order, few)])
        centre = self.likelihood.bank_centre(drawings)
        whole = spec.exact_bank or len(centre) <= spec.bank_dimensions
        basis = None if whole else _leading_subspace(drawings - centre, spec.bank_dimensions)
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("basis", basis, persistent=False)

        keys, offsets = [], []
        for size in sizes.unique().tolist():
            for drawings, costs in _draw(generator, order[sizes[order] == size], latents[:size]):
                keys.append(self._project(centred := drawings - centre))
                offsets.append(self.likelihood.bank_offsets(centred, costs))
        firsts = torch.empty_like(sizes).scatter(0, order, sizes[order].cumsum(0) - sizes[order])
        tables = {"latents": latents, "keys": torch.cat(keys), "offsets": torch.cat(offsets)}
        for name, table in (tables | {"sizes": sizes, "firsts": firsts}).items():
            self.register_buffer(name, table.to(device), persistent=False)

    def look_up(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's lowest energy (targets, groups), and the latent that has it.

        It is for groups of one size.
        """

        def best(queries: Tensor) -> tuple[Tensor, Tensor]:
            products = all_dots(queries.flatten(0, 1), self.keys)
            scores = self.likelihood.bank_scores(products, self.offsets)
            return scores.view(len(queries), len(self.sizes), -1).min(dim=2)

        centred = self._centred(targets)
        parts = self._project(centred).split(self._at_once(len(self.keys)))
        scores, entries = map(torch.cat, zip(*map(best, parts), strict=True))
        return scores + self.likelihood.bank_target_errors(centred)[:, None], self.latents[entries]

    def look_up_pairs(self, targets: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The same for each pair, at a cost that does not depend on the number of groups."""
        queries = self._project(centred := self._centred(targets))

        def best(groups: Tensor, tile: Tensor) -> tuple[Tensor, ...]:
            sizes = self.sizes[groups, None]
            places = torch.arange(int(sizes.max()), device=groups.device).minimum(sizes - 1)
            rows = self.firsts[groups, None] + places  # a short bank repeats its last entry
            products = queries[pairs.images[tile]].flatten(1, 2) @ F.embedding(rows, self.keys).mT
            scores = self.likelihood.bank_scores(products, self.offsets[rows][:, None])
            lowest, entries = scores.min(dim=2)
            return lowest, places.gather(1, entries)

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


def largest_bank(generator: Generator, spec: SearchSpec) -> int:
    pixels, factors = generator.shape.pixels, [n**spec.bank_growth for n in generator.group_sizes]
    width = pixels if spec.exact_bank else min(pixels, spec.bank_dimensions)
    return int(
        Bank.MAX_BYTES / (4 * max(width * sum(factors), generator.latent_size * max(factors)))
    )


def check_bank_fits(generator: Generator, spec: SearchSpec) -> None:
    if spec.bank > (most := largest_bank(generator, spec)):
        raise AnasynError(
            f"A bank of {spec.bank:,} for each of {generator.groups:,} decoders is past the "
            f"limit of {Bank.MAX_BYTES / 1e9:g} GB. Set bank to at most {most:,}."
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


def _draw(generator: Generator, among: Tensor, latents: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """These groups' drawings of the same latents, and the latents' costs, group by group."""
    rows = chunk_rows(generator.likelihood.drawn.pixels, latents.device)
    for groups in among.to(latents.device).split(max(1, rows // len(latents))):
        penalty = generator.penalty(groups)
        for part in latents.split(rows):
            tiles = generator.used(part.expand(len(groups), -1, -1), groups)
            yield generator.draw(tiles, groups).flatten(0, 1), penalty(tiles)[0].flatten()
