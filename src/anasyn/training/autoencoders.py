"""Train ABS and E-ABS, with sizes chosen from the data."""

import math

from anasyn.classifiers.flat import FlatClassifier
from anasyn.configs import Autoencoders
from anasyn.data.distances import class_distance
from anasyn.generators.generator import Generator
from anasyn.grouping.groups import Grouping
from anasyn.search.bank import check_bank_fits
from anasyn.training.batches import Sampler
from anasyn.training.calibration import calibrate
from anasyn.training.defaults import fill, rounded, within
from anasyn.training.loop import optimise, round_to_half
from anasyn.training.objectives import AutoencoderObjective
from anasyn.training.run import Run

BANK_BUDGET = 30_000
"""Bank entries over all groups."""
CALIBRATION_SHORTLIST = 12
"""Classes that rank lower than this in the bank hold no probability worth a search."""
NATS_BETWEEN_CLASSES = 60
"""Sets the prior's weight from the data's scale. On MNIST it gives 0.8; the authors use 1."""
BINARY_PRIOR = 2.5
"""Thresholded images redraw worse. A heavier prior keeps the drawings' edges soft."""


def train_flat(config: Autoencoders, run: Run) -> FlatClassifier:
    grouping = Grouping.flat(len(run.classes))
    config = resolve(config, run, len(grouping))
    model = FlatClassifier(config, run.classes, train_generator(config, run, grouping))
    judge = model
    if len(run.classes) > CALIBRATION_SHORTLIST and config.shortlist == "all":
        judge = model.with_search(shortlist=CALIBRATION_SHORTLIST)
    model.calibration = calibrate(judge, run, scales=config.binary)
    return model


def train_generator(config: Autoencoders, run: Run, grouping: Grouping) -> Generator:
    """One decoder per group, trained against its rivals in the same contest."""
    assert config.updates
    check_bank_fits(config, len(grouping), run.shape)
    generator = Generator(config, len(grouping), run.shape, run.seed).to(run.device)
    sampler = Sampler(run.train.images.to(run.device), run.train.targets, grouping)
    objective = AutoencoderObjective(generator, config, grouping, sampler)
    optimise(generator, objective, run, updates=config.updates, learning_rate=config.learning_rate)
    if not (config.encoder or config.shared_encoder):
        generator.encoders = None
    round_to_half(generator)
    return generator


def resolve(config: Autoencoders, run: Run, groups: int) -> Autoencoders:
    """Fill in the settings that were left to the data."""
    images = len(run.train.images)
    per_group = images / groups
    distance = max(class_distance(*run.train), 0.01)
    most_updates = 16_000 if config.discriminative else 20_000
    return fill(
        config,
        prior_weight=rounded(
            distance**2 / NATS_BETWEEN_CLASSES * (BINARY_PRIOR if config.binary else 1)
        ),
        latent_size=within(4, round(2 + 0.9 * math.log(per_group)), 12),
        width=within(32, 16 * round(math.sqrt(per_group) / 12), 96),
        bank=within(16, BANK_BUDGET // groups, 1000),
        updates=within(300, 100 * round(images**0.9 / 100), most_updates),
    )
