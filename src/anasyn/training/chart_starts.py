"""An atlas before any training: from clusters and local PCA, or from a model's decoders."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.flat import FlatClassifier
from anasyn.configs import Atlas
from anasyn.data.images import to_unit
from anasyn.generators.charts import Charts
from anasyn.search.searcher import Pairs
from anasyn.seeds import stream
from anasyn.tensors import principal_axes
from anasyn.training.batches import augment
from anasyn.training.run import Run

SUBSPACE_IMAGES = 10_000
IMAGES_PER_TANGENT = 4
"""A class with fewer gets augmented copies, whose tangents are then small turns and shifts."""
KMEANS_ROUNDS = 10


@torch.no_grad()
def start_charts(config: Atlas, run: Run) -> Charts:
    assert config.charts and config.rank and config.dimensions
    each, rank, rng = config.charts, config.rank, stream(run.seed, "charts")
    charts = Charts(len(run.classes), each, rank, config.dimensions, run.shape.pixels)
    images, targets = run.train

    def at_least(count: int, members: Tensor) -> Tensor:
        originals = to_unit(images[members])
        copies = originals[torch.arange(max(0, count - len(members))) % len(members)]
        return torch.cat([originals, augment(copies, config.augment, rng)]).flatten(1)

    chosen = torch.randperm(len(images), generator=rng)[:SUBSPACE_IMAGES]
    sample = at_least(IMAGES_PER_TANGENT * config.dimensions, chosen)
    charts.mean[:] = sample.mean(0).half()  # as they will be saved
    charts.axes[:] = principal_axes(sample - charts.mean, config.dimensions).half()

    scatter = []
    for index, members in enumerate(
        targets.argsort(stable=True).split(targets.bincount().tolist())
    ):
        points = (at_least(IMAGES_PER_TANGENT * each * rank, members) - charts.mean) @ charts.axes
        for chart, cluster in enumerate(_clusters(points, each, rank + 1, rng), index * each):
            charts.centres[chart] = cluster.mean(0)
            centred = (cluster - charts.centres[chart]) / math.sqrt(len(cluster))
            _, deviations, directions = torch.linalg.svd(centred, full_matrices=False)
            charts.tangents[chart] = (deviations[:, None] * directions)[:rank]
            scatter.append(centred.square().sum())
    # As in probabilistic PCA, a tangent's length is its deviation over that of the noise.
    charts.tangents[:] /= (torch.stack(scatter).mean() / config.dimensions + 1e-6).sqrt()
    # A tangent that is exactly zero has no gradient, and would never grow.
    charts.tangents[:] += (
        0.01 * torch.randn(charts.tangents.shape, generator=rng) / config.dimensions**0.5
    )
    if run.start:
        _follow_decoders(charts, run.start)
    return charts


def _clusters(points: Tensor, count: int, fewest: int, rng: torch.Generator) -> list[Tensor]:
    """k-means. A cluster of fewer than `fewest` points borrows the nearest others."""
    centres = points[torch.randperm(len(points), generator=rng)[:count]]
    for _ in range(KMEANS_ROUNDS):
        distances = torch.cdist(centres, points)
        members = F.one_hot(distances.argmin(0), count).T.bool()
        members.scatter_(1, distances.topk(fewest, largest=False).indices, True)
        centres = F.normalize(members.float(), p=1) @ points
    return [points[row] for row in members]


def _follow_decoders(charts: Charts, model: FlatClassifier) -> None:
    """Move each centre to its class's best drawing of it, and take the decoder's tangents there.

    A chart of higher rank than the latent keeps its other tangents.
    """
    searcher, generator = model.searcher, model.searcher.generator
    centres = (charts.centres @ charts.axes.T + charts.mean).to(model.device)
    owners = torch.arange(len(centres), device=model.device) // charts.each
    pairs = Pairs.of(owners[:, None])
    starts = torch.cat([searcher.look_up(part)[1] for part in centres.split(model.batch_size)])
    latents = searcher.descend(centres, pairs, starts[pairs])[1][:, : generator.latent_size]
    for chart, (owner, latent) in enumerate(zip(owners, latents, strict=True)):
        drawing, tangents = (
            part[0, 0].cpu() for part in generator.linearise(latent[None, None], owner[None])
        )
        charts.centres[chart] = (drawing - charts.mean) @ charts.axes
        # The model charges prior_weight |z|^2 / 2 for a latent, and a chart charges |u|^2.
        _, lengths, directions = torch.linalg.svd(tangents @ charts.axes, full_matrices=False)
        tangents = lengths[:, None] * directions * math.sqrt(2 / generator.prior_weight)
        count = min(len(tangents), charts.tangents.shape[1])
        charts.tangents[chart, :count] = tangents[:count]
