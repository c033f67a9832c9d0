"""An atlas before any training: from clusters and local PCA, or from a model's decoders."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.redrawer import Redrawer
from anasyn.configs import Atlas
from anasyn.data.images import to_unit
from anasyn.generators.charts import Charts
from anasyn.generators.likelihoods import FreeGain, Likelihood, Photo, choose_likelihood
from anasyn.search.tiles import Pairs
from anasyn.seeds import stream
from anasyn.tensors import principal_axes
from anasyn.training.batches import augment
from anasyn.training.run import Run

SUBSPACE_IMAGES = 10_000
IMAGES_PER_TANGENT = 4
"""A class with fewer gets augmented copies, whose tangents are then small turns and shifts."""
KMEANS_ROUNDS = 10
SHARPER = {"blur": 0.06, "window": 0.2}
"""Charts cannot shift a drawing as a warp does, and do better on finer and more central detail."""


@torch.no_grad()
def start_charts(config: Atlas, run: Run) -> Charts:
    assert config.charts and config.rank and config.dimensions
    each, rank, rng = config.charts, config.rank, stream(run.seed, "charts")
    charts = Charts(len(run.classes), each, rank, config.dimensions, run.shape.pixels)
    images, targets = run.train

    def at_least(count: int, members: Tensor) -> Tensor:
        originals = to_unit(images[members])
        copies = originals[torch.arange(max(0, count - len(members))) % len(members)]
        return torch.cat([originals, augment(copies, config.augment or 0, rng)]).flatten(1)

    chosen = torch.randperm(len(images), generator=rng)[:SUBSPACE_IMAGES]
    sample = at_least(IMAGES_PER_TANGENT * config.dimensions, chosen)
    likelihood = choose_likelihood(config.likelihood, run.shape)
    if isinstance(likelihood, Photo):
        likelihood = Photo(run.shape, **SHARPER)
    free_gain = isinstance(likelihood, FreeGain)
    mean, axes = _subspace(sample, config.dimensions, likelihood)
    charts.mean[:], charts.axes[:] = mean.half(), axes.half()  # as they will be saved
    # A chart through zero, with no offset, draws its images at any gain.
    charts.centres.requires_grad_(not free_gain)
    charts.offsets.requires_grad_(not free_gain)

    scatter = []
    for index, members in enumerate(
        targets.argsort(stable=True).split(targets.bincount().tolist())
    ):
        points = (at_least(IMAGES_PER_TANGENT * each * rank, members) - charts.mean) @ charts.axes
        clusters = _clusters(points, each, rank + 1, rng, signless=free_gain)
        for chart, cluster in enumerate(clusters, index * each):
            charts.centres[chart] = 0 if free_gain else cluster.mean(0)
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


def _subspace(sample: Tensor, dimensions: int, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """A point and orthonormal axes.

    With a free gain, targets only *choose* the axes, which are then blind to what the likelihood
    makes free. An image is still projected linearly, so radii stay in its own pixels.
    """
    if not isinstance(likelihood, FreeGain):
        mean = sample.mean(0)
        return mean, principal_axes(sample - mean, dimensions)
    axes = principal_axes(likelihood.targets(sample), dimensions).T
    (filters,) = torch.func.vjp(likelihood.detail, axes)[1](axes)
    return torch.full_like(sample[0], 0.5), torch.linalg.qr(filters.T).Q


def _clusters(
    points: Tensor, count: int, fewest: int, rng: torch.Generator, *, signless: bool
) -> list[Tensor]:
    """k-means. A cluster of fewer than `fewest` points borrows the nearest others.

    If `signless`, only a point's line through zero counts.
    """
    points = F.normalize(points) if signless else points
    centres = points[torch.randperm(len(points), generator=rng)[:count]]
    for _ in range(KMEANS_ROUNDS):
        products = F.normalize(centres) @ points.T
        distances = -products.abs() if signless else torch.cdist(centres, points)
        members = F.one_hot(distances.argmin(0), count).T.bool()
        members.scatter_(1, distances.topk(fewest, largest=False).indices, True)
        centres = F.normalize(members * (products.sign() if signless else 1.0), p=1) @ points
    return [points[row] for row in members]


def _follow_decoders(charts: Charts, model: Redrawer) -> None:
    """Move each centre to its class's best drawing of it, and take the decoder's tangents there.

    A chart of higher rank than the latent keeps its other tangents.
    """
    searcher, generator = model.searcher, model.searcher.generator
    centres = (charts.centres @ charts.axes.T + charts.mean).to(model.device)
    owners = model.drawers[:, 0].repeat_interleave(charts.each)
    pairs = Pairs.of(owners[:, None])
    starts = searcher.starts(centres, pairs)
    latents = searcher.descend(centres, pairs, starts)[1][:, : generator.latent_size]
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
