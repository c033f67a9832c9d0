"""Train an atlas in a fixed subspace, on its tight certificate."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas
from anasyn.data.distances import class_distance
from anasyn.data.images import to_unit
from anasyn.errors import AnasynError
from anasyn.generators.charts import Solved, select
from anasyn.grouping.groups import Grouping
from anasyn.pipelines.atlas import SubspaceAtlas
from anasyn.proofs import bounds
from anasyn.specs import Blueprint, ChartsSpec, TrainingSpec
from anasyn.training.batches import Sampler, augment
from anasyn.training.chart_objective import ChartObjective
from anasyn.training.chart_starts import SHARPER, start_subspace
from anasyn.training.defaults import augmentation, fill, rounded, within
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.loop import optimise
from anasyn.training.run import Run

RADIUS_SHARE = 0.23
"""The default radius, as a share of the median distance from an image to another class."""
MAX_DIMENSIONS = 144
"""Further axes hold mostly noise, and cost time in proportion."""
TANGENT_BUDGET = 20_000
"""Tangents over all charts. It bounds the time for an image."""


def train_subspace(config: Atlas, run: Run) -> SavedModel:
    config = resolve(config, run)
    constants = run.earlier.pipeline.blueprint.constants if run.earlier else SHARPER
    blueprint = Blueprint(config, constants, run.classes, run.shape).recording(ChartsSpec)
    atlas = SubspaceAtlas(blueprint)
    start_subspace(atlas, config.augment or 0, run)
    points = atlas.lens(to_unit(run.train.spread_sample()).flatten(1))
    distance = max(
        atlas.likelihood.class_distance(points, lambda: class_distance(*run.train)), 0.01
    )
    blueprint = replace(blueprint, config=fill(config, radius=rounded(RADIUS_SHARE * distance)))
    sampler = run.sampler(Grouping.flat(len(run.classes)))
    spec = blueprint.spec(TrainingSpec)
    objective = CertificateObjective(atlas.to(run.device), spec, sampler, distance)
    optimise(atlas, objective, run, spec)
    return SavedModel(blueprint, atlas.state_dict(), {})


def resolve(config: Atlas, run: Run) -> Atlas:
    """Fill in the settings that were left to the data."""
    images, classes = len(run.train.images), len(run.classes)
    if run.start and config.likelihood not in (None, "pixels"):
        raise AnasynError("An atlas that starts from a model has the likelihood pixels.")
    likelihood = config.likelihood or ("pixels" if run.start else best_likelihood(run.train))
    # With a free gain, the subspace must leave out what is to cost nothing.
    roomy = run.shape.pixels if likelihood == "pixels" else math.ceil(run.shape.pixels / 3)
    dimensions = config.dimensions or min(MAX_DIMENSIONS, roomy)
    rank = config.rank or within(1, min(dimensions // 5, max(8, TANGENT_BUDGET // classes)), 24)
    if not rank <= dimensions <= run.shape.pixels:
        raise AnasynError(
            f"rank ({rank}) may not exceed dimensions ({dimensions}), nor that an image's "
            f"{run.shape.pixels} values."
        )
    each = min(round(math.sqrt(images / classes) / 2.5), TANGENT_BUDGET // (classes * rank))
    return fill(
        config,
        likelihood=likelihood,
        dimensions=dimensions,
        rank=rank,
        augment=augmentation(images, classes),
        charts=within(1, each, 30),
        updates=round(run.effort * within(200, 100 * round(images**0.72 / 100), 4000)),
    )


class CertificateObjective(ChartObjective):
    """Three terms: the clean margin, the proved radius, and the own class's energy.

    Energies are counted in units of the squared distance between classes, and radii in units of
    that distance, so that the same weights suit any data.
    """

    MARGIN_UNIT, RADIUS_UNIT, RIVAL_UNIT = 0.03, 0.02, 0.005
    """The widths over which the margin's loss, the radius's loss and the nearest rival soften."""
    REDRAWING_WEIGHT = 0.1
    """Keeps the centres looking like images, and the energy of use in rejecting."""
    OVERSHOOT = 1.05
    """New images have slightly smaller radii than those trained on."""
    PLAIN_SHARE = 0.85
    """A plain radius is about this share of the tight one."""
    RIVALS, CONTESTED_SHARE = 3, 0.4
    """The tight bound is slow, so only these charts and this share of a batch get it."""

    def __init__(
        self, atlas: SubspaceAtlas, spec: TrainingSpec, sampler: Sampler, distance: float
    ) -> None:
        self.atlas, self.spec, self.sampler, self.distance = atlas, spec, sampler, distance

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        while True:
            _, tiles, class_ids = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.spec.augment, rng).flatten(1)
            yield self._loss(images, class_ids.flatten().to(images.device))

    def _loss(self, images: Tensor, class_ids: Tensor) -> Tensor:
        solved, points = self.atlas.charts.solve(torch.float32), self.atlas.lens(images)
        with torch.no_grad():
            margins = bounds.margins_of(solved, points, class_ids)
        nearest = margins.values.argmin(dim=1)
        unit = self.atlas.likelihood.squared_unit(points, self.distance)
        own, rival = solved.energies_of(torch.stack([margins.own, nearest]), points) / unit
        # A chart's offset must not pay for its drawing.
        drawing_error = own - select(solved.offsets, margins.own) / unit
        losses = (
            F.softplus((own - rival) / self.MARGIN_UNIT) + self.REDRAWING_WEIGHT * drawing_error
        )
        loss: Tensor = losses.mean()
        return loss + self._unproved(solved, images, points, margins) if self.spec.radius else loss

    def _unproved(
        self, solved: Solved, images: Tensor, points: Tensor, margins: bounds.Margins
    ) -> Tensor:
        """A smooth count of the share of images whose proved radius falls short.

        Only the images near the goal have a gradient, so only they get the tight bound.
        """
        goal, axes = self.OVERSHOOT * self.spec.radius, self.atlas.lens.axes
        with torch.no_grad():
            plain, t = bounds.plain_radii(margins)
            plain, rivals = plain.topk(
                min(self.RIVALS, plain.shape[1] - solved.each), largest=False
            )
            miss = (plain[:, 0] - self.PLAIN_SHARE * goal).abs()
            rows = miss.topk(math.ceil(self.CONTESTED_SHARE * len(miss)), largest=False).indices
            own, rivals = margins.own[rows], rivals[rows]
            bound = bounds.TightBound(solved, axes, images[rows], points[rows], own, rivals)
            changes, t = bound.approach(t[rows].gather(1, rivals))
            proved, edges = bound.radii(changes, t), points[rows, None] + changes @ axes
        # The envelope theorem: a radius grows as the margin at the ball's edge does, over 2 t r.
        at_edge = solved.energies_of(rivals, edges) - solved.energies_of(own[:, None], edges)
        steepness = 2 * t * proved.clamp(min=goal / 4)
        radii = (proved + (at_edge - at_edge.detach()) / steepness) / self.distance
        softest = -self.RIVAL_UNIT * (-radii / self.RIVAL_UNIT).logsumexp(dim=1)
        shortfalls = (goal / self.distance - softest) / self.RADIUS_UNIT
        return shortfalls.sigmoid().sum() / len(images)
