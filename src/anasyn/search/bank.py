"""The bank: prior samples, decoded once, among which one matrix product finds each start."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import FreeGain
from anasyn.search.tiles import Pairs, chunk_rows, map_tiles
from anasyn.seeds import stream
from anasyn.tensors import dot, principal_axes


class Bank(nn.Module):
    """`size` latents, and what each group draws from them.

    Drawings are kept as coordinates in their own principal subspace, with their exact lengths. A
    look-up then misses only the product of what target and drawing have outside that subspace.
    With `exact`, they are kept whole.
    """

    DIMENSIONS = 64
    KEPT_SHARE = 0.9
    """As Schott et al. do, draw more samples than needed and drop the least likely."""
    SUBSPACE_SAMPLES = 1024
    SCORES_AT_ONCE = 1_000_000
    MOST_BYTES = 3_000_000_000

    latents: Tensor
    centre: Tensor
    basis: Tensor | None
    keys: Tensor
    offsets: Tensor

    def __init__(self, generator: Generator, size: int, *, exact: bool = False) -> None:
        super().__init__()
        self.free_gain = isinstance(generator.likelihood, FreeGain)
        self.planes = generator.likelihood.planes
        device = generator.noise.device
        drawn = math.ceil(size / self.KEPT_SHARE)
        samples = torch.randn(drawn, generator.latent_size, generator=stream("bank"))
        latents = samples[samples.norm(dim=1).argsort()[:size].sort().values].to(device)

        few = latents[: math.ceil(self.SUBSPACE_SAMPLES / generator.groups)]
        drawings = torch.cat([drawings for drawings, _ in _draw_all(generator, few)])
        centre = drawings.mean(0) * (not self.free_gain)  # a gain scales about zero
        whole = exact or len(centre) <= self.DIMENSIONS
        basis = None if whole else principal_axes(drawings - centre, self.DIMENSIONS)
        for name, tensor in {"latents": latents, "centre": centre, "basis": basis}.items():
            self.register_buffer(name, tensor, persistent=False)

        keys, offsets = [], []
        for drawings, costs in _draw_all(generator, latents):
            centred = drawings - centre
            keys.append(self._project(centred))
            offsets.append(costs if self.free_gain else costs + dot(centred, centred))
        shape = generator.groups, size
        self.register_buffer("keys", torch.cat(keys).unflatten(0, shape), persistent=False)
        self.register_buffer("offsets", torch.cat(offsets).view(shape), persistent=False)

    def look_up(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's lowest energy (targets, groups), and the latent that has it."""
        queries, lengths = self._queries(targets)
        keys, offsets = self.keys.flatten(0, 1)[None], self.offsets.view(1, -1)
        best = [
            self._scores(some[None], keys, offsets).view(-1, *self.offsets.shape).min(dim=2)
            for some in queries.split(self._at_once(offsets.numel(), targets.device))
        ]
        energies, entries = (torch.cat(parts) for parts in zip(*best, strict=True))
        return energies + lengths[:, None], self.latents[entries]

    def look_up_pairs(self, targets: Tensor, pairs: Pairs) -> Tensor:
        """Each pair's best latent, at a cost that does not depend on the number of groups."""
        queries, _ = self._queries(targets)

        def best(groups: Tensor, tile: Tensor) -> tuple[Tensor]:
            scores = self._scores(
                queries[pairs.images[tile]], self.keys[groups], self.offsets[groups]
            )
            return (scores.min(dim=2).indices,)

        rows = self._at_once(len(self.latents), targets.device)
        return self.latents[map_tiles(best, pairs.groups, rows)[0]]

    def _at_once(self, entries: int, device: torch.device) -> int:
        budget = self.SCORES_AT_ONCE * (1 if device.type == "cpu" else 200)
        return max(16, budget // (entries * self.planes))

    def _queries(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates (targets, planes, dimensions), and each target's error with no drawing."""
        centred = targets.unflatten(1, (self.planes, -1)) - self.centre
        lengths = dot(centred, centred).sum(1)
        return self._project(centred), lengths.fill_(
            FreeGain.LENGTH**2
        ) if self.free_gain else lengths

    def _scores(self, queries: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
        """(tiles, rows, entries): the energies, less the error with no drawing."""
        if not self.free_gain:
            return torch.baddbmm(offsets[:, None], queries[:, :, 0], keys.mT, alpha=-2)
        # The best gain takes away the square of the target's part along the drawing.
        along = (queries.flatten(1, 2) / FreeGain.LENGTH) @ keys.mT
        return offsets[:, None] - torch.unflatten(along.square_(), 1, (-1, self.planes)).sum(2)

    def _project(self, centred: Tensor) -> Tensor:
        return centred if self.basis is None else centred @ self.basis


def largest_bank(config: Autoencoders, groups: int, shape: Shape) -> int:
    width = shape.pixels if config.exact_bank else min(shape.pixels, Bank.DIMENSIONS)
    return Bank.MOST_BYTES // (4 * width * groups)


def check_bank_fits(config: Autoencoders, groups: int, shape: Shape) -> None:
    """Refuse at once a bank that would exhaust memory."""
    assert config.bank
    most = largest_bank(config, groups, shape)
    if config.bank > most:
        raise AnasynError(
            f"A bank of {config.bank:,} for each of {groups:,} decoders is past the limit of "
            f"{Bank.MOST_BYTES / 1e9:g} GB. Set bank to at most {most:,}."
        )


def _draw_all(generator: Generator, latents: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Every group's drawings of the same latents, and the latents' costs, in group order."""
    rows = chunk_rows(generator.likelihood.drawn.pixels, latents.device)
    every_group = torch.arange(generator.groups, device=latents.device)
    for groups in every_group.split(max(1, rows // len(latents))):
        penalty = generator.penalty(groups)
        for part in latents.split(rows):
            tiles = generator.used(part.expand(len(groups), -1, -1), groups)
            yield generator.draw(tiles, groups).flatten(0, 1), penalty(tiles)[0].flatten()
