"""An atlas before any training: from clusters and local PCA, or from a model's decoders."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.data.images import to_unit
from anasyn.pipelines.atlas import AtlasPipeline, SubspaceAtlas
from anasyn.seeds import stream
from anasyn.training.batches import augment
from anasyn.training.continuing import take_charts, take_lens
from anasyn.training.run import Run

SUBSPACE_IMAGES = 10_000
"""More hardly move the principal axes."""
IMAGES_PER_TANGENT = 4
"""A class with fewer gets augmented copies, whose tangents are then small turns and shifts."""
SHARPER: dict[str, Any] = {"blur": 0.06, "window": 0.2}
"""Charts cannot shift a drawing as a warp does, and do better on finer and more central detail."""
KMEANS_ROUNDS = 10
"""Training moves the charts anyway, so rough clusters will do."""


@torch.no_grad()
def start_subspace(atlas: SubspaceAtlas, strength: float, run: Run) -> None:
    """`strength` is that of the augmentation."""
    lens, images, rng = atlas.lens, run.train.images, stream(run.seed, "subspace")
    dimensions = lens.axes.shape[1]

    def varied(images: Tensor) -> Tensor:
        return augment(images, strength, rng).flatten(1)

    if run.earlier:
        take_lens(lens, run.earlier)
    else:
        chosen = images[torch.randperm(len(images), generator=rng)[:SUBSPACE_IMAGES]]
        sample = _at_least(IMAGES_PER_TANGENT * dimensions, chosen, varied)
        mean, axes = atlas.likelihood.subspace(sample, partial(principal_axes, count=dimensions))
        lens.mean[:], lens.axes[:] = mean.half(), axes.half()  # as they will be saved
    start_charts(atlas, varied, run)
    if run.start:
        _follow_decoders(atlas, run.start)


@torch.no_grad()
def start_charts(
    atlas: AtlasPipeline[Any], varied: Callable[[Tensor], Tensor], run: Run, most: int | None = None
) -> None:
    """From at `most` so many images of each class. `varied` augments images, and flattens them."""
    charts, (images, class_ids), rng = atlas.charts, run.train, stream(run.seed, "charts")
    (_, rank, dimensions), each = charts.tangents.shape, charts.each
    through_zero = atlas.likelihood.through_zero
    charts.centres.requires_grad_(not through_zero)
    charts.offsets.requires_grad_(not through_zero)

    scatter, by_class = [], class_ids.argsort(stable=True).split(class_ids.bincount().tolist())
    for class_id, members in enumerate(by_class):
        some = images[members[:: math.ceil(len(members) / (most or len(members)))]]
        sample = _at_least(IMAGES_PER_TANGENT * each * rank, some, varied)
        points = torch.cat([atlas.lens(part) for part in sample.split(250)])
        clusters = _clusters(points, each, rank + 1, rng, signless=through_zero)
        for chart, cluster in enumerate(clusters, class_id * each):
            charts.centres[chart] = 0 if through_zero else cluster.mean(0)
            centred = (cluster - charts.centres[chart]) / math.sqrt(len(cluster))
            _, deviations, directions = torch.linalg.svd(centred, full_matrices=False)
            charts.tangents[chart] = (deviations[:, None] * directions)[:rank]
            scatter.append(centred.square().sum())
    # As in probabilistic PCA, a tangent's length is its deviation over that of the noise.
    charts.tangents[:] /= (torch.stack(scatter).mean() / dimensions + 1e-6).sqrt()
    # A tangent that is exactly zero has no gradient, and would never grow.
    charts.tangents[:] += 0.01 * torch.randn(charts.tangents.shape, generator=rng) / dimensions**0.5
    if run.earlier:
        take_charts(atlas, run.earlier)


def principal_axes(rows: Tensor, count: int) -> Tensor:
    """(values, count), orthonormal."""
    from sklearn.utils.extmath import randomized_svd

    return torch.from_numpy(randomized_svd(rows.numpy(), count, n_iter=3, random_state=0)[2].T)


def _at_least(count: int, images: Tensor, varied: Callable[[Tensor], Tensor]) -> Tensor:
    originals = to_unit(images)
    copies = originals[torch.arange(max(0, count - len(images))) % len(images)]
    return torch.cat([originals.flatten(1), varied(copies)])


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


def _follow_decoders(atlas: SubspaceAtlas, model: Classifier) -> None:
    """Move each centre to its class's best drawing of it, and take the decoder's tangents there.

    A chart of higher rank than the latent keeps its other tangents.
    """
    lens, charts = atlas.lens, atlas.charts
    class_ids = torch.arange(len(model.classes)).repeat_interleave(charts.each)
    centres = charts.centres @ lens.axes.T + lens.mean
    drawings, tangents = model.pipeline.linearise(centres, class_ids)
    charts.centres[:] = lens(drawings)
    _, lengths, directions = torch.linalg.svd(tangents @ lens.axes, full_matrices=False)
    count = min(lengths.shape[1], charts.tangents.shape[1])
    charts.tangents[:, :count] = (lengths[..., None] * directions)[:, :count]
