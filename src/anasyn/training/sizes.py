"""The sizes of decoders and of their search and training, chosen from the data."""

import math

from anasyn.configs import Autoencoders
from anasyn.data.distances import class_distance
from anasyn.generators.encoders import encoder_cells
from anasyn.generators.warps import Warp
from anasyn.specs import Blueprint, NetworkSpec, SearchSpec
from anasyn.training.defaults import FEW_IMAGES, augmentation, fill, rounded, within
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.run import Run

BANK_BUDGET = 30_000
"""Bank entries over all groups. The look-up then costs about as much as one descent."""
WARPED_BANK, WARPED_BANK_BUDGET = 150, 250_000
"""A warped group's drawings are sharp, and with fewer entries the shortlist would miss it."""
NATS_BETWEEN_CLASSES = 60
"""Sets the prior's weight from the data's scale. On MNIST it gives 0.8; the authors use 1."""
BINARY_PRIOR = 2.5
"""Thresholded images redraw worse. A heavier prior keeps the drawings' edges soft."""
FREE_GAIN_PRIOR = 0.6
"""Targets of a standard contrast have one scale, whatever the data."""
MIN_WARPED_SIDE = 16
"""Resampling would blur a smaller image more than a warp could gain."""
UNION_FACTOR = 1.6
"""The latent of a decoder of several classes, over that of one class. The thesis has 16 over 10."""
GRID = 8
"""The trunk decoder's work grows with the cells of its grid, which has at most this many a side."""
WEIGHT_BUDGET = 4_000_000
"""For one layer over all groups, so that a model's file stays near 10 MB."""
MAX_PRIVATE_HEADS, MAX_PRIVATE_DISCRIMINATORS = 50, 100
"""With more groups, each is drawn too seldom in training to learn such a layer of its own."""
TEMPLATE_RATE = 6.0
"""Under a warp, a shared layer's bias is a group's whole template, and must learn faster."""


def with_likelihood_and_latent(config: Autoencoders, run: Run, *, extra: int = 0) -> Autoencoders:
    """The latent holds the warp, what one class's images can fill, and `extra` dimensions."""
    likelihood = config.likelihood or ("pixels" if config.binary else best_likelihood(run.train))
    # Crops of photographs are never aligned, and a few drawings show too few of a class's slants.
    # A warp doubles the cost of a search, so plentiful handwriting goes without.
    warp = 6 if likelihood != "pixels" else Warp.MAX_SIZE * (run.images_per_class < FEW_IMAGES)
    fits = min(run.shape[1:]) >= MIN_WARPED_SIDE and warp < (config.latent_size or math.inf)
    config = fill(config, likelihood=likelihood, warp=warp * fits)
    filled = within(4, round(2 + 0.9 * math.log(run.images_per_class)), 12)  # 10 for MNIST
    own = max(2, filled - 2) if config.warp else filled
    return fill(config, latent_size=(config.warp or 0) + own + extra)


def union_size(config: Autoencoders) -> int:
    """The latent for a decoder of several classes, given that for one."""
    assert config.latent_size and config.warp is not None
    return config.warp + round(UNION_FACTOR * max(0, config.latent_size - config.warp))


def sized(
    config: Autoencoders,
    run: Run,
    groups: int,
    *,
    decoders: int | None = None,
    max_updates: int = 6000,
) -> Blueprint:
    """With every remaining setting chosen. Each group has a decoder, unless `decoders` is given."""
    config, images = with_likelihood_and_latent(config, run), len(run.train.images)
    prior_weight = FREE_GAIN_PRIOR
    if config.likelihood == "pixels":
        prior_weight = max(class_distance(*run.train), 0.01) ** 2 / NATS_BETWEEN_CLASSES
    # An update with a warp, or on photographs, is slower. These keep a run to about ten minutes.
    if config.likelihood != "pixels" or config.warp:
        max_updates = min(max_updates, 4000 if config.likelihood == "pixels" else 3000)
    least_bank = min(WARPED_BANK, WARPED_BANK_BUDGET // groups) if config.warp else 0
    config = fill(
        config,
        prior_weight=rounded(prior_weight * (BINARY_PRIOR if config.binary else 1)),
        width=within(32, 16 * round(math.sqrt(run.images_per_class) / 12), 96),
        bank=within(max(16, least_bank), BANK_BUDGET // groups, 1000),
        updates=within(300, 100 * round(images**0.9 / 100), max_updates),
        augment=augmentation(images, len(run.classes)),
    )
    return _with_layout(config, run, groups, decoders or groups)


def _with_layout(config: Autoencoders, run: Run, groups: int, decoders: int) -> Blueprint:
    """Which layers the groups share."""
    assert config.width and config.latent_size
    patch = max(2, math.ceil(max(run.shape[1:]) / GRID))
    features = math.prod(math.ceil(side / patch) for side in run.shape[1:]) * NetworkSpec.features
    shared = decoders == 1 or decoders * config.width * features > WEIGHT_BUDGET
    encoder_inputs = encoder_cells(run.shape, patch) * NetworkSpec.encoder_channels
    separate_width = min(128, WEIGHT_BUDGET // (decoders * encoder_inputs))
    return Blueprint(config, {}, run.classes, run.shape).recording(
        NetworkSpec,
        SearchSpec,
        patch=patch,
        shared_features=shared,
        feature_bias_rate=TEMPLATE_RATE if config.warp and shared and decoders > 1 else 1.0,
        encoder_width=max(config.latent_size, 256 if config.shared_encoder else separate_width),
        # Under a warp, a latent's dimensions mean the same for all groups.
        shared_head=bool(config.warp) and decoders > MAX_PRIVATE_HEADS,
        shared_discriminator=config.shared_encoder
        and (decoders == groups or groups > MAX_PRIVATE_DISCRIMINATORS),
    )
