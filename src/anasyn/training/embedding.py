"""The unconditional autoencoder in whose latent space classes are compared (thesis 2.2)."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from anasyn.configs import EABS, Autoencoders
from anasyn.data.images import to_unit
from anasyn.grouping.distances import Distances
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.assembly import searching_pipeline
from anasyn.progress import notify
from anasyn.seeds import stream
from anasyn.training.autoencoders import train_generator
from anasyn.training.run import Run
from anasyn.training.sizes import sized

LATENT_SIZE = 16
WIDTH = 96
"""The sizes of a tree's root, which also draws many classes."""
MAX_UPDATES = 1000
"""Classes fall apart in the latent space long before they are drawn well."""
MAX_IMAGES = 30_000
"""Over all classes. The table of distances grows with the square of this."""


class Embedding(NamedTuple):
    latents: Tensor
    """(images, dimensions)."""
    class_ids: Tensor

    def distances(self) -> Distances:
        return Distances.of(self.latents, self.class_ids)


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
        decoder=config.decoder,
        kl=config.kl,
        discriminator=config.discriminator,
        likelihood=config.likelihood,
        binary=config.binary,
        discriminative=False,
        updates=config.updates,
    )
    blueprint = sized(settings, run, [1])
    updates = min(vars(blueprint.config)["updates"], MAX_UPDATES)
    settings = replace(cast(EABS, blueprint.config), updates=updates)
    blueprint = replace(blueprint, config=settings, classes=run.classes[:1])
    pipeline = searching_pipeline(blueprint, run.seed)
    unwatched = replace(run, checkpoint=None, monitor=None)
    train_generator(pipeline, Grouping.whole(len(run.classes)), unwatched)
    generator = pipeline.generator

    images, class_ids = run.train
    shuffled = torch.randperm(len(class_ids), generator=stream(run.seed, "embedding"))
    in_order = shuffled[class_ids[shuffled].argsort(stable=True)]
    by_class = in_order.split(class_ids.bincount().tolist())
    chosen = torch.cat([members[: max(2, MAX_IMAGES // len(by_class))] for members in by_class])
    group, latents = torch.zeros(1, dtype=torch.long, device=run.device), []
    with torch.no_grad():
        for some in chosen.split(1000):
            batch = generator.likelihood.targets(to_unit(images[some].to(run.device)).flatten(1))
            latents.append(generator.posterior(generator.features(batch)[None], group)[0][0].cpu())
    return Embedding(torch.cat(latents), class_ids[chosen])
