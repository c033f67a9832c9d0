"""The unconditional autoencoder in whose latent space classes are compared (thesis 2.2)."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.configs import EABS, Autoencoders
from anasyn.data.images import to_unit
from anasyn.generators.generator import Generator
from anasyn.grouping.distances import Distances
from anasyn.grouping.groups import Grouping
from anasyn.progress import notify
from anasyn.seeds import stream
from anasyn.training.autoencoders import resolve, train_generator
from anasyn.training.run import Run

LATENT_SIZE = 16
WIDTH = 96
MOST_UPDATES = 1000
MOST_IMAGES = 30_000
"""Over all classes. The table of distances grows with the square of this."""


class Embedding(NamedTuple):
    latents: Tensor
    """(images, dimensions)."""
    targets: Tensor

    def distances(self) -> Distances:
        return Distances.of(self.latents, self.targets)


def embed(config: Autoencoders, run: Run) -> Embedding:
    """Train one adversarial autoencoder on all classes, briefly, and encode the training images.

    It keeps no checkpoint: a run that continues repeats it, and gets the same result.
    """
    if run.progress:
        notify("Learning which classes look alike.")
    settings = EABS(
        latent_size=LATENT_SIZE,
        width=WIDTH,
        warp=0,
        likelihood=config.likelihood,
        binary=config.binary,
        discriminative=False,
        updates=config.updates,
    )
    settings = resolve(settings, run, groups=1)
    settings = replace(settings, updates=min(settings.updates or 0, MOST_UPDATES))
    generator = Generator(settings, 1, run.shape, run.seed)
    whole = Grouping.whole(len(run.classes))
    train_generator(generator, settings, replace(run, checkpoint=None), whole)

    images, targets = run.train
    shuffled = torch.randperm(len(targets), generator=stream(run.seed, "embedding"))
    by_class = shuffled[targets[shuffled].argsort(stable=True)].split(targets.bincount().tolist())
    chosen = torch.cat([members[: max(2, MOST_IMAGES // len(by_class))] for members in by_class])
    group, latents = torch.zeros(1, dtype=torch.long, device=run.device), []
    with torch.no_grad():
        for some in chosen.split(1000):
            batch = generator.likelihood.targets(to_unit(images[some].to(run.device)).flatten(1))
            latents.append(generator.encode(batch[None], group)[0][0].cpu())
    return Embedding(torch.cat(latents), targets[chosen])
