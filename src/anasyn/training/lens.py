"""Train an atlas and its lens together, on the radii that they prove."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas
from anasyn.data.images import to_unit
from anasyn.errors import AnasynError
from anasyn.generators.charts import Solved, select
from anasyn.grouping.groups import Grouping
from anasyn.lenses.trained import TrainedLens
from anasyn.pipelines.atlas import TrainedLensAtlas
from anasyn.seeds import stream
from anasyn.specs import Blueprint, ChartsSpec, LensSpec, TrainingSpec
from anasyn.training.batches import Sampler, augment, noise_images
from anasyn.training.chart_starts import start_charts
from anasyn.training.defaults import FEW_IMAGES, fill, within
from anasyn.training.lens_weights import constrained, start_axes
from anasyn.training.loop import WARM_UP, optimise
from anasyn.training.run import Run

MANY_IMAGES = 5000
"""From here on a lens is wider, and has more charts of higher rank: it no longer overfits."""
START_IMAGES, START_VALUES = 2000, 25_000_000
"""Enough for the first axes, which training then moves. Of large images, fewer must do."""
RATES = {"charts.tangents": 6.0, "axes": 0.2, "dimming": 0.04}
"""Factors on the learning rate, by the weights' names. They follow each one's size."""
WARM_UPDATES = 45
"""The first margins are so thin that a few full steps would make one class win everywhere."""


def train_lens(config: Atlas, run: Run) -> SavedModel:
    blueprint, large = lens_blueprint(config, run), len(run.train.images) >= MANY_IMAGES
    atlas, spec = TrainedLensAtlas(blueprint), blueprint.spec(TrainingSpec)
    lens, rng = atlas.lens, stream(run.seed, "lens")

    def varied(images: Tensor, rng: torch.Generator) -> Tensor:
        return augment(images, spec.augment, rng, whole_pixels=lens.averages).flatten(1)

    with constrained(lens, rng):
        order = torch.randperm(len(run.train.images), generator=rng)
        count = within(4 * len(lens.axes), START_VALUES // run.shape.pixels, START_IMAGES)
        rows = order[torch.arange(count) % len(order)].split(100)
        sample = (varied(to_unit(run.train.images[some]), rng) for some in rows)
        # The border of a crop is mostly clutter, which few images cannot learn to ignore.
        dimming = 0.0 if config.lens != "shapes" else 0.3 if large else 1.0
        start_axes(lens, torch.cat(list(sample)), dimming)
        start_charts(atlas, lambda images: varied(images, rng), run, most=START_IMAGES // 4)
        sampler = run.sampler(Grouping.flat(len(run.classes)), images_at_once=128 if large else 64)
        objective = RadiusObjective(atlas.to(run.device), spec, sampler, varied)
        warm_up = max(WARM_UP, WARM_UPDATES / (spec.updates + 2 * WARM_UPDATES))
        optimise(atlas, objective, run, spec, RATES, warm_up)
    _sketch(atlas, run)
    return SavedModel(blueprint, atlas.state_dict(), {})


def lens_blueprint(config: Atlas, run: Run) -> Blueprint:
    images, classes = len(run.train.images), len(run.classes)
    large, has_goal = images >= MANY_IMAGES, config.radius is not None
    config = fill(
        config,
        likelihood="gain",
        pooling="blend" if config.radius else "max",
        light=False,
        width=48 if large else 32,
        radius=0.0,
        radius_weight=0.0 if has_goal else 0.02 if config.lens == "textures" else 0.1,
        augment=0.5 if large and run.images_per_class >= FEW_IMAGES else 1.0,
        charts=within(1, round(math.sqrt(run.images_per_class) / 8), 8),
        updates=default_updates(images),
    )
    # The first convolution leaves a grid of about 16 cells a side, or 32 for a texture's grain.
    cells = 32 if config.lens == "textures" else 16
    stride = max(1, round(math.sqrt(run.shape.height * run.shape.width) / cells))
    constants = {"stride": stride, "noise": 1e-4}  # a lens shortens noise too
    roomy = fill(config, dimensions=128 if large else 96)
    wanted = Blueprint(roomy, constants, run.classes, run.shape)
    with torch.device("meta"):
        most = len(TrainedLens(wanted.spec(LensSpec), run.shape).axes)
    rank = within(2, 3000 // classes, 16 if large else 6)
    config = fill(config, dimensions=most, rank=within(1, rank, most // 2))
    if not (config.rank or 0) <= (config.dimensions or 0) <= most:
        raise AnasynError(f"rank may not exceed dimensions, nor that this lens's {most} features.")
    return Blueprint(config, constants, run.classes, run.shape).recording(ChartsSpec, LensSpec)


def default_updates(images: int) -> int:
    return within(300, 100 * round(3 * images**0.8 / 100 + 5), 15_000)


@torch.no_grad()
def _sketch(atlas: TrainedLensAtlas, run: Run) -> None:
    """An image counts for the best of its class's charts, and a little for the others."""
    charts, (images, class_ids) = atlas.charts.solve(torch.float32), run.train
    sums, totals = torch.zeros_like(atlas.sketches), torch.zeros_like(atlas.sketches[:, :1])
    for rows in torch.arange(len(images)).split(250):
        some = to_unit(images[rows]).flatten(1).to(sums.device)
        allies = charts.belong_to(class_ids[rows].to(sums.device))
        points = atlas.lens(some)
        scores = charts.scores(points, charts.along(points)).masked_fill(~allies, torch.inf)
        weights = (scores == scores.amin(0)) + 0.01 * allies
        sums += weights @ some
        totals += weights.sum(1, keepdim=True)
    atlas.sketches.copy_((sums / totals).half())


class RadiusObjective:
    """A soft count of the images whose radius, to any rival chart, falls short of a goal.

    With a `radius`, that is the goal. With none, the goal is a share of the batch's mean, in angles
    behind the lens, which asks for accuracy alone. `radius_weight` then rewards the lens for
    keeping lengths, which turns those angles into radii in pixels.
    """

    GOAL_SHARE = 0.7
    OVERSHOOT = 1.4
    """The loss is soft, and new images have smaller radii than those trained on."""
    SOFTNESS = 0.25
    """As a share of the goal."""
    RAMP = 0.4
    """The share of training over which the goal rises. Set at once, it stalls the lens."""
    MAX_LOSS, MAX_TEXTURE_LOSS = 3.3, 20.0
    """Where an image's loss levels off, so that hopeless and mislabelled ones stop pulling. Faint
    textures start out looking hopeless, and need longer."""
    MAX_CLASS_LOSS = 16.0
    """Over the number of classes, a floor under those: it must not pay to give up one of two."""
    STRANGER_WEIGHT = 0.2
    """On the share of noise that any chart draws. Without it, a lens makes noise look known."""

    def __init__(
        self,
        atlas: TrainedLensAtlas,
        spec: TrainingSpec,
        sampler: Sampler,
        varied: Callable[[Tensor, torch.Generator], Tensor],
    ) -> None:
        self.atlas, self.spec, self.sampler, self.varied = atlas, spec, sampler, varied

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        for update in itertools.count():
            groups, tiles = self.sampler.draw(rng)
            images = self.varied(tiles.flatten(0, 1), rng)
            class_ids = groups.repeat_interleave(tiles.shape[1]).to(images.device)
            ramp = min(1.0, (progress + update / self.spec.updates) / self.RAMP)
            noise = noise_images(self.atlas.lens.shape, rng).flatten(1).to(images.device)
            points, strangers = self.atlas.lens(torch.cat([images, noise])).split(
                [len(images), len(noise)]
            )
            charts = self.atlas.charts.solve(torch.float32)
            drawn = (charts.frames @ F.normalize(strangers).T).square().sum(1).amax(0)
            loss = self._loss(charts, images, points, class_ids, ramp)
            yield loss + self.STRANGER_WEIGHT * drawn.mean()

    def _loss(
        self, charts: Solved, images: Tensor, points: Tensor, class_ids: Tensor, ramp: float
    ) -> Tensor:
        radii, allies = _signed_radii(charts, points, class_ids)

        def typical(radii: Tensor) -> Tensor:
            return radii.masked_fill(allies, torch.inf).amin(1).abs().mean() + 1e-12

        reward: Tensor | float = 0.0
        if self.spec.radius:
            # Dim images cannot reach the goal, and must not take over.
            planes = images.unflatten(1, (self.atlas.lens.shape.channels, -1))
            contrasts = (planes - planes.mean(2, keepdim=True)).flatten(1).norm(dim=1)
            goal = self.OVERSHOOT * self.spec.radius * (0.2 + 0.8 * ramp)
            shortfalls = 1 - radii / _relative(contrasts).sqrt() / goal
        else:
            angles = radii / _relative(points.norm(dim=1))
            shortfalls = self.GOAL_SHARE * ramp - angles / typical(angles).detach()
            reward = self.spec.radius_weight * (typical(radii) / typical(angles)).log()
        # The clamp keeps denormal numbers, which are very slow, out of the backward pass.
        logits = (shortfalls / self.SOFTNESS).clamp(min=-30).masked_fill(allies, -torch.inf)
        most = self.MAX_TEXTURE_LOSS if self.atlas.lens.averages else self.MAX_LOSS
        levelling = ramp / max(most, self.MAX_CLASS_LOSS / len(self.atlas.blueprint.classes)) + 1e-3
        losses = -torch.expm1(-levelling * F.softplus(logits.logsumexp(1))) / levelling
        return losses.mean() - reward


def _signed_radii(charts: Solved, points: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
    """(images, charts): about the plain radius, but negative for a lost margin; and the own charts.

    This is `bounds.margins_of` for charts through zero, in a form that can be differentiated.
    """
    frames = charts.frames  # (charts, rank, dimensions)
    along = (frames.flatten(0, 1) @ points.T).view(*frames.shape[:2], -1)  # (charts, rank, images)
    scores = -along.square().sum(1)
    allies = charts.belong_to(class_ids)
    best, own = scores.masked_fill(~allies, torch.inf).min(0)
    ours = select(frames, own)
    drawings = ((ours * points[:, None]).sum(2, keepdim=True) * ours).sum(1)
    across = (frames.flatten(0, 1) @ drawings.T).view_as(along)
    framed = across - frames @ frames.mT @ along
    slopes = (drawings.square().sum(1) - ((across + framed) * along).sum(1)).clamp(min=1e-12)
    # The root of f - 2 |D| r - k r^2, where k is the share of D that lies along the rival chart.
    margins, curvatures = scores - best, (framed.square().sum(1) / slopes).clamp(max=1).detach()
    radii = margins / (slopes.sqrt() + (slopes + curvatures * margins.clamp(min=0)).sqrt())
    return radii.T, allies.T


def _relative(lengths: Tensor) -> Tensor:
    """(images, 1), with a mean of 1. None is under about a twentieth."""
    lengths = lengths + 0.05 * lengths.mean() + 1e-12
    return (lengths / lengths.mean().detach())[:, None]
