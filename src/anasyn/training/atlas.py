"""Train an atlas on its own certificate."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.atlas import AtlasClassifier
from anasyn.configs import Atlas
from anasyn.data.distances import SAMPLE, class_distance
from anasyn.data.images import to_unit
from anasyn.errors import AnasynError
from anasyn.generators import certificate
from anasyn.generators.charts import Charts, Solved, select
from anasyn.grouping.groups import Grouping
from anasyn.training.batches import Sampler, augment
from anasyn.training.calibration import calibrate
from anasyn.training.chart_starts import start_charts
from anasyn.training.defaults import augmentation, fill, rounded, within
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.loop import optimise, round_to_half
from anasyn.training.run import Run

RADIUS_SHARE = 0.23
"""The default radius, as a share of the median distance from an image to another class."""
CONTRAST_SHARE = 0.4
MOST_DIMENSIONS = 144
TANGENT_BUDGET = 20_000
"""Tangents over all charts."""


def train_atlas(config: Atlas, run: Run) -> AtlasClassifier:
    config = resolve(config, run)
    charts = start_charts(config, run)
    distance = max(_class_distance(config, charts, run), 0.01)
    config = fill(config, radius=rounded(RADIUS_SHARE * distance))
    charts.to(run.device)
    if config.updates:
        grouping = Grouping.flat(len(run.classes))
        sampler = Sampler(run.train.images.to(run.device), run.train.targets, grouping)
        objective = CertificateObjective(charts, config, sampler, distance)
        optimise(charts, objective, run, updates=config.updates, learning_rate=config.learning_rate)
    round_to_half(charts)
    model = AtlasClassifier(config, run.classes, run.shape, charts)
    model.calibration = calibrate(model, run)
    return model


def _class_distance(config: Atlas, charts: Charts, run: Run) -> float:
    """With a free gain all classes meet at zero, and only contrast keeps them apart."""
    if config.likelihood == "pixels":
        return class_distance(*run.train)
    sample = to_unit(run.train.images[:: math.ceil(len(run.train.images) / SAMPLE)]).flatten(1)
    return CONTRAST_SHARE * float(((sample - charts.mean) @ charts.axes).norm(dim=1).median())


def resolve(config: Atlas, run: Run) -> Atlas:
    """Fill in the settings that were left to the data."""
    images, classes = len(run.train.images), len(run.classes)
    if run.start and config.likelihood not in (None, "pixels"):
        raise AnasynError("An atlas that starts from a model has the likelihood pixels.")
    likelihood = config.likelihood or ("pixels" if run.start else best_likelihood(run.train))
    # With a free gain, the subspace must leave out what is to cost nothing.
    roomy = run.shape.pixels if likelihood == "pixels" else math.ceil(run.shape.pixels / 3)
    dimensions = config.dimensions or min(MOST_DIMENSIONS, roomy)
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
        updates=within(200, 100 * round(images**0.72 / 100), 4000),
    )


class CertificateObjective:
    """Three terms: the clean margin, the proved radius, and the own class's energy.

    Energies are counted in units of the squared distance between classes, and radii in units of
    that distance, so that the same weights suit any data.
    """

    MARGIN_UNIT = 0.03
    REDRAWING_WEIGHT = 0.1
    """Keeps the centres looking like images, and the energy of use in rejecting."""
    RADIUS_WEIGHT = 1.0
    RADIUS_UNIT = 0.02
    OVERSHOOT = 1.05
    RIVAL_UNIT = 0.005
    RIVALS = 3
    CONTESTED_SHARE = 0.4

    def __init__(self, charts: Charts, config: Atlas, sampler: Sampler, distance: float) -> None:
        self.charts, self.config, self.sampler, self.distance = charts, config, sampler, distance

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        while True:
            groups, tiles = self.sampler.draw(rng)
            images = augment(tiles.flatten(0, 1), self.config.augment or 0, rng).flatten(1)
            yield self._loss(images, groups.repeat_interleave(tiles.shape[1]).to(images.device))

    def _loss(self, images: Tensor, targets: Tensor) -> Tensor:
        charts, solved = self.charts, self.charts.solve(torch.float32)
        points = (images - charts.mean) @ charts.axes
        with torch.no_grad():
            contest = certificate.contest(solved, points, charts.each, targets)
        nearest = contest.margins.argmin(dim=1)
        unit: Tensor | float = self.distance**2
        if self.config.likelihood != "pixels":
            unit = CONTRAST_SHARE**2 * points.square().sum(1) + 1e-3 * unit
        own, rival = solved.energies_of(torch.stack([contest.own, nearest]), points) / unit
        # A chart's offset must not pay for its drawing.
        drawing_error = own - select(solved.offsets, contest.own) / unit
        loss: Tensor = (
            F.softplus((own - rival) / self.MARGIN_UNIT) + self.REDRAWING_WEIGHT * drawing_error
        ).mean()
        if self.config.radius:
            loss = loss + self.RADIUS_WEIGHT * self._unproved(solved, images, points, contest)
        return loss

    def _unproved(
        self, solved: Solved, images: Tensor, points: Tensor, contest: certificate.Contest
    ) -> Tensor:
        """A smooth count of the share of images whose proved radius falls short.

        Only the images near the goal have a gradient, so only they get the tight bound.
        """
        assert self.config.radius
        goal, axes = self.OVERSHOOT * self.config.radius, self.charts.axes
        with torch.no_grad():
            plain, t = certificate.plain_radii(*contest[1:])
            count = min(self.RIVALS, plain.shape[1] - self.charts.each)
            plain, rivals = plain.topk(count, largest=False)
            miss = (plain[:, 0] - 0.85 * goal).abs()
            rows = miss.topk(math.ceil(self.CONTESTED_SHARE * len(miss)), largest=False).indices
            own, rivals = contest.own[rows], rivals[rows]
            duels = certificate.Duels(solved, axes, images[rows], points[rows], own, rivals)
            changes, t = duels.approach(t[rows].gather(1, rivals))
            proved, edges = duels.radii(changes, t), points[rows, None] + changes @ axes
        # The envelope theorem: a radius grows as the margin at the ball's edge does, over 2 t r.
        at_edge = solved.energies_of(rivals, edges) - solved.energies_of(own[:, None], edges)
        steepness = 2 * t * proved.clamp(min=goal / 4)
        radii = (proved + (at_edge - at_edge.detach()) / steepness) / self.distance
        softest = -self.RIVAL_UNIT * (-radii / self.RIVAL_UNIT).logsumexp(dim=1)
        return torch.sigmoid((goal / self.distance - softest) / self.RADIUS_UNIT).sum() / len(
            images
        )
