"""Train an atlas and its lens together, on the radii that they prove."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas
from anasyn.data.images import to_unit
from anasyn.errors import AnasynError
from anasyn.grouping.groups import Grouping
from anasyn.lenses.trained import TrainedLens
from anasyn.pipelines.atlas import TrainedLensAtlas
from anasyn.seeds import stream
from anasyn.specs import Blueprint, ChartsSpec, LensSpec, TrainingSpec
from anasyn.training.batches import varied
from anasyn.training.chart_starts import start_charts
from anasyn.training.continuing import take_lens
from anasyn.training.defaults import FEW_IMAGES, fill, within
from anasyn.training.lens_objective import RadiusObjective
from anasyn.training.lens_weights import constrained, start_axes, start_kernels
from anasyn.training.loop import WARM_UP, optimise
from anasyn.training.run import Run

MANY_IMAGES = 5000
"""From here on a lens is wider, and has more charts of higher rank: it no longer overfits."""
START_IMAGES, START_VALUES = 2000, 25_000_000
"""Enough for the first axes, which training then moves. Of large images, fewer must do."""
RATES = {"charts.tangents": 6.0, "dimming": 0.04}
WHITENED = {"kernel": 4.0, "axes": 4.0}
"""Factors on the learning rate for Adam and for Muon. They follow each weight's size."""
WARM_UPDATES = 45
"""The first margins are so thin that a few full steps would make one class win everywhere."""


class Sizes(NamedTuple):
    dimensions: int
    rank: int
    first_chart: int
    """The images of a class that one chart covers. Four times as many get two."""


CONVOLVED_SIZES = Sizes(96, 6, 64), Sizes(128, 16, 64)
LINEAR_SIZES = Sizes(128, 16, 256), Sizes(200, 48, 256)
"""For few images and for many. With no convolution to straighten it, a class needs more room."""


def train_lens(config: Atlas, run: Run) -> SavedModel:
    blueprint, large = lens_blueprint(config, run), len(run.train.images) >= MANY_IMAGES
    atlas, spec = TrainedLensAtlas(blueprint), blueprint.spec(TrainingSpec)
    lens, rng = atlas.lens, stream(run.seed, "lens")
    vary = partial(varied, spec=spec, rng=rng, whole_pixels=lens.averages)
    if run.earlier:
        take_lens(lens, run.earlier)
    else:
        start_kernels(lens, rng)
    with constrained(lens, rng):
        if not run.earlier:
            order = torch.randperm(len(run.train.images), generator=rng)
            count = within(4 * len(lens.axes), START_VALUES // run.shape.pixels, START_IMAGES)
            rows = order[torch.arange(count) % len(order)].split(100)
            sample = (vary(to_unit(run.train.images[some])) for some in rows)
            # The border of a crop is mostly clutter, which few images cannot learn to ignore.
            dimming = 0.0 if config.lens != "shapes" else 0.3 if large else 1.0
            start_axes(lens, torch.cat(list(sample)), dimming)
        start_charts(atlas, vary, run, most=START_IMAGES // 4)
        sampler = run.sampler(Grouping.flat(len(run.classes)), images_at_once=128 if large else 64)
        objective = RadiusObjective(atlas.to(run.device), spec, sampler)
        warm_up = max(WARM_UP, WARM_UPDATES / (spec.updates + 2 * WARM_UPDATES))
        rates, whitened = (RATES, WHITENED) if lens.layers else (_linear_rates(spec.updates), {})
        optimise(atlas, objective, run, spec, rates, warm_up, whitened)
    if not run.is_trial:
        _sketch(atlas, run)
    return SavedModel(blueprint, atlas.state_dict(), {})


def _linear_rates(updates: int) -> dict[str, float]:
    """Its axes have a weight for each pixel. Moved far, they learn the training images by heart."""
    return {"charts.tangents": 1.0, "axes": 1 / math.sqrt(updates + 25), "dimming": 0.0}


def lens_blueprint(config: Atlas, run: Run) -> Blueprint:
    images, classes = len(run.train.images), len(run.classes)
    large, has_goal = images >= MANY_IMAGES, config.radius is not None or config.is_attacked
    sizes = (LINEAR_SIZES if config.lens == "linear" else CONVOLVED_SIZES)[large]
    config = fill(
        config,
        likelihood="gain",
        pooling="blend" if config.radius else "max",
        light=False,
        width=48 if large else 32,
        radius=0.0,
        radius_weight=0.0 if has_goal else 0.02 if config.lens == "textures" else 0.1,
        attack_radius=0.0,
        augment=0.5 if large and run.images_per_class >= FEW_IMAGES else 1.0,
        mirror=False,
        clutter=False,
        charts=within(1, round(math.sqrt(run.images_per_class / sizes.first_chart)), 8),
        updates=round(run.effort * default_updates(config, images)),
    )
    # The first convolution leaves a grid of about 16 cells a side, or 32 for a texture's grain.
    cells = 32 if config.lens == "textures" else 16
    stride = max(1, round(math.sqrt(run.shape.height * run.shape.width) / cells))
    constants: Mapping[str, Any] = {"stride": stride, "noise": 1e-4}  # a lens shortens noise too
    if run.earlier:
        constants = run.earlier.pipeline.blueprint.constants
    roomy = fill(config, dimensions=sizes.dimensions)
    wanted = Blueprint(roomy, constants, run.classes, run.shape)
    with torch.device("meta"):
        most = len(TrainedLens(wanted.spec(LensSpec), run.shape).axes)
    rank = within(2, 3000 // classes, sizes.rank)
    config = fill(config, dimensions=most, rank=within(1, rank, most // 2))
    if not (config.rank or 0) <= (config.dimensions or 0) <= most:
        raise AnasynError(f"rank may not exceed dimensions, nor that this lens's {most} features.")
    return Blueprint(config, constants, run.classes, run.shape).recording(ChartsSpec, LensSpec)


def default_updates(config: Atlas, images: int) -> int:
    """Convolutions take twice as long to reach a radius as to reach their accuracy."""
    factor = 2 if config.lens != "linear" and (config.radius or config.is_attacked) else 1
    return factor * min(100 * round(1.5 * images**0.8 / 100 + 3), 7500)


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
