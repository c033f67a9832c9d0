"""Train one autoencoder per group, with sizes chosen from the data."""

import math
from typing import TypeVar

from anasyn.classifiers.flat import FlatClassifier
from anasyn.classifiers.redrawer import Redrawer
from anasyn.configs import Autoencoders, Code, Flat, Latent
from anasyn.data.distances import SAMPLE, class_distance
from anasyn.data.images import to_unit
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import FreeGain
from anasyn.generators.warps import Warp
from anasyn.grouping.groups import Grouping
from anasyn.search.bank import check_bank_fits
from anasyn.training.batches import Sampler
from anasyn.training.calibration import calibrate
from anasyn.training.defaults import FEW_IMAGES, augmentation, fill, rounded, within
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.loop import optimise, round_to_half
from anasyn.training.objectives import AutoencoderObjective
from anasyn.training.run import Run

Settings = TypeVar("Settings", bound=Autoencoders)
Model = TypeVar("Model", bound=Redrawer)

BANK_BUDGET = 30_000
"""Bank entries over all groups."""
WARPED_BANK, WARPED_BANK_BUDGET = 150, 250_000
"""A warped group's drawings are sharp, and with fewer entries the shortlist would miss it."""
CALIBRATION_SHORTLIST = 12
"""Classes that rank lower than this in the bank hold no probability worth a search."""
NATS_BETWEEN_CLASSES = 60
"""Sets the prior's weight from the data's scale. On MNIST it gives 0.8; the authors use 1."""
BINARY_PRIOR = 2.5
"""Thresholded images redraw worse. A heavier prior keeps the drawings' edges soft."""
SMALLEST_WARPED = 16
FREE_GAIN_PRIOR = 0.6
"""Targets of a standard contrast have one scale, whatever the data."""


def train_flat(config: Flat, run: Run) -> FlatClassifier:
    config = resolve(config, run, len(run.classes))
    grouping = Grouping.flat(len(run.classes))
    generator = FlatClassifier.untrained(config, run.classes, run.shape, run.seed)
    model = FlatClassifier(config, run.classes, train_generator(generator, config, run, grouping))
    judge = model
    if len(run.classes) > CALIBRATION_SHORTLIST and config.shortlist == "all":
        judge = model.with_search(shortlist=CALIBRATION_SHORTLIST)
    model.calibration = calibrate(judge, run, scales=config.binary)
    return model


def train_redrawer(kind: type[Model], config: Autoencoders, run: Run) -> Model:
    """`config` is resolved."""
    generator = kind.untrained(config, run.classes, run.shape, run.seed)
    grouping = kind.grouping_for(config, run.classes)
    model = kind(config, run.classes, train_generator(generator, config, run, grouping))
    model.calibration = calibrate(model, run)
    return model


def train_generator(
    generator: Generator,
    config: Autoencoders,
    run: Run,
    grouping: Grouping,
    kind: type[AutoencoderObjective] = AutoencoderObjective,
) -> Generator:
    """Each group's decoder is trained against its rivals in the same contest."""
    assert config.updates
    check_bank_fits(config, len(grouping), run.shape)
    if not isinstance(generator.likelihood, FreeGain):
        some = run.train.images[:: math.ceil(len(run.train.images) / SAMPLE)]
        generator.decoders.start_at(float(to_unit(some).mean()))
    generator.to(run.device)
    sampler = Sampler(run.train.images.to(run.device), run.train.targets, grouping)
    objective = kind(generator, config, grouping, sampler)
    optimise(generator, objective, run, updates=config.updates, learning_rate=config.learning_rate)
    if not (config.encoder or config.shared_encoder):
        generator.encoders = None
    round_to_half(generator)
    return generator


def resolve(config: Settings, run: Run, groups: int) -> Settings:
    """Fill in the settings that were left to the data."""
    likelihood = config.likelihood or ("pixels" if config.binary else best_likelihood(run.train))
    images, classes = len(run.train.images), len(run.classes)
    prior_weight, most_updates = FREE_GAIN_PRIOR, 3000
    if likelihood == "pixels":
        prior_weight = max(class_distance(*run.train), 0.01) ** 2 / NATS_BETWEEN_CLASSES
        most_updates = 20_000 - 4000 * config.discriminative if isinstance(config, Flat) else 6000
    config = fill(config, likelihood=likelihood, warp=_warp(config, run, likelihood))
    least_bank = min(WARPED_BANK, WARPED_BANK_BUDGET // groups) if config.warp else 0
    most_updates = min(most_updates, 4000) if config.warp else most_updates
    config = fill(
        config,
        prior_weight=rounded(prior_weight * (BINARY_PRIOR if config.binary else 1)),
        latent_size=_latent_size(config, run),
        width=within(32, 16 * round(math.sqrt(images / classes) / 12), 96),
        bank=within(max(16, least_bank), BANK_BUDGET // groups, 1000),
        updates=within(300, 100 * round(images**0.9 / 100), most_updates),
        augment=augmentation(images, classes),
    )
    assert config.latent_size and config.warp is not None
    if config.warp > min(config.latent_size, Warp.LARGEST):
        raise AnasynError(f"warp may be at most {Warp.LARGEST}, and at most latent_size.")
    return config


def _warp(config: Autoencoders, run: Run, likelihood: str) -> int:
    """Crops of photographs are never aligned, and a few drawings show too few of a class's slants.

    It doubles the cost of a search, so plentiful handwriting goes without.
    """
    few = len(run.train.images) < FEW_IMAGES * len(run.classes)
    size = 6 if likelihood != "pixels" else Warp.LARGEST * few
    fits = min(run.shape[1:]) >= SMALLEST_WARPED and size < (config.latent_size or math.inf)
    return size * fits


def _latent_size(config: Autoencoders, run: Run) -> int:
    """What one class's images can fill beside the warp; more for a union of classes, or for all."""
    filled = within(4, round(2 + 0.9 * math.log(len(run.train.images) / len(run.classes))), 12)
    own = max(2, filled - 2) if config.warp else filled
    if isinstance(config, Latent):
        own += 2 * math.ceil(math.log2(len(run.classes))) - 2
    return (config.warp or 0) + (union_size(own) if isinstance(config, Code) else own)


def union_size(latent_size: int) -> int:
    """For a decoder of several classes."""
    return round(1.6 * latent_size)
