"""The bank: prior samples, decoded once, among which one matrix product finds each start."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from anasyn.configs import Autoencoders
from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator, Score
from anasyn.search.tiles import chunk_rows
from anasyn.seeds import stream
from anasyn.tensors import principal_axes


class Bank(nn.Module):
    """`size` latents, and what each group draws from them.

    Drawings are kept as coordinates in their own principal subspace, with their exact lengths. A
    look-up then misses only the product of what image and drawing have outside that subspace.
    With `exact`, they are kept whole.
    """

    DIMENSIONS = 64
    KEPT_SHARE = 0.9
    """As Schott et al. do, draw more samples than needed and drop the least likely."""
    SUBSPACE_SAMPLES = 1024
    SCORES_AT_ONCE = 2_000_000
    MOST_BYTES = 3_000_000_000

    latents: Tensor
    centre: Tensor
    basis: Tensor | None
    keys: Tensor
    offsets: Tensor

    def __init__(self, generator: Generator, size: int, *, exact: bool = False) -> None:
        super().__init__()
        device = generator.noise.device
        drawn = math.ceil(size / self.KEPT_SHARE)
        samples = torch.randn(drawn, generator.latent_size, generator=stream("bank"))
        latents = samples[samples.norm(dim=1).argsort()[:size].sort().values].to(device)

        few = latents[: math.ceil(self.SUBSPACE_SAMPLES / generator.groups)]
        drawings = torch.cat([score.drawings for score in _draw_all(generator, few)])
        centre = drawings.mean(0)
        whole = exact or len(centre) <= self.DIMENSIONS
        basis = None if whole else principal_axes(drawings - centre, self.DIMENSIONS)
        for name, tensor in {"latents": latents, "centre": centre, "basis": basis}.items():
            self.register_buffer(name, tensor, persistent=False)

        keys, offsets = [], []
        for score in _draw_all(generator, latents, centre):
            keys.append(-2 * self._project(score.drawings - centre))
            offsets.append(score.energies)
        self.register_buffer("keys", torch.cat(keys), persistent=False)
        self.register_buffer("offsets", torch.cat(offsets), persistent=False)

    def look_up(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For flat images, each group's lowest energy (images, groups), and the latent with it."""
        centred = images - self.centre
        at_once = max(16, self.SCORES_AT_ONCE // len(self.keys))
        best = [
            torch.addmm(self.offsets, queries, self.keys.T)
            .unflatten(1, (-1, len(self.latents)))
            .min(dim=2)
            for queries in self._project(centred).split(at_once)
        ]
        energies, entries = (torch.cat(parts) for parts in zip(*best, strict=True))
        return energies + centred.square().sum(1, keepdim=True), self.latents[entries]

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


def _draw_all(
    generator: Generator, latents: Tensor, image: Tensor | None = None
) -> Iterator[Score]:
    """Every group's drawings of the same latents, with energies for `image`, in group order."""
    pixels = generator.shape.pixels
    image = latents.new_zeros(pixels) if image is None else image
    rows = chunk_rows(pixels, latents.device)
    every_group = torch.arange(generator.groups, device=latents.device)
    for groups in every_group.split(max(1, rows // len(latents))):
        energy = generator.energy(image, groups)
        for part in latents.split(rows):
            energies, drawings, gradient = energy(part.expand(len(groups), -1, -1))
            yield Score(energies.flatten(), drawings.flatten(0, 1), gradient)
