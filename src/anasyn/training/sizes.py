"""The sizes of decoders and of their search and training, chosen from the data."""

import math
from collections.abc import Sequence
from typing import Any

from anasyn.configs import Autoencoders
from anasyn.data.distances import class_distance
from anasyn.generators.decoders import trunk_grid
from anasyn.generators.encoders import encoder_cells
from anasyn.generators.warps import Warp
from anasyn.grouping.codes import fewest_bits
from anasyn.specs import Blueprint, NetworkSpec, SearchSpec
from anasyn.training.defaults import FEW_IMAGES, augmentation, fill, rounded, within
from anasyn.training.likelihoods import best_likelihood, best_smoothing
from anasyn.training.run import Run

BANK_BUDGET = 30_000
"""Bank entries over all groups. The look-up then costs about as much as one descent."""
WARPED_BANK, WARPED_BANK_BUDGET = 150, 250_000
"""A warped group's drawings are sharp, and with fewer entries the shortlist would miss it."""
BANK_GROWTH = 0.5
"""A group's bank grows with the root of its size, since a group's classes look alike."""
NATS_BETWEEN_CLASSES = 60
"""Sets the prior's weight from the data's scale. On MNIST it gives 0.8; the authors use 1."""
BINARY_PRIOR = 2.5
"""Thresholded images redraw worse. A heavier prior keeps the drawings' edges soft."""
WARPED_PRIOR, SMOOTHED_PRIOR = 1 / 5, 1 / 3
"""For few images, where a warp, and smoothing, each take away most of the error between two. With
plenty, the full prior is as accurate, and far more robust: it keeps rivals from warping at will."""
FREE_GAIN_PRIOR = 1.5
"""Targets of a standard contrast have one scale, whatever the data. Under a lighter prior, a rival
can reach an image with an unlikely latent, and the answer depends on how long it is searched."""
PHOTO_LATENT = 2
"""A photograph of a thing varies in about twice as many ways as a drawing of it."""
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
FEW_CLASSES = 16
"""With more, a bank no longer finds the class, nor a dense layer draws half of them sharply."""
UPDATES_PER_PART = 14
"""A batch has 240 images, so a class is drawn over 3,000 times."""
MAX_UPDATES, MAX_DISCRIMINATIVE_UPDATES = 20_000, 16_000
"""Either takes under an hour on one core."""
ATTACKED_PHOTO_UPDATES, ATTACKED_PHOTO_CONTESTS = 2000, 40
"""For the images, and for each class against its rivals. Adversarial examples of photographs are
overfitted far sooner than clean ones (Rice, Wong and Kolter 2020), or than those of drawings."""
SMOOTHED_SHORTLIST = 2.5
"""The shortlist's factor under smoothing, where a descent takes away most of its start's error."""
START_FACTOR = 1.7
"""At the shortlist's own factor, an attack on the encoder can push the true class off the list. It
is for plain pixels: under the other likelihoods, few classes fall so far behind."""


def with_likelihood_and_latent(config: Autoencoders, run: Run, *, extra: int = 0) -> Autoencoders:
    """The latent holds the warp, what one class's images can fill, and `extra` dimensions."""
    is_plain = config.binary or config.smoothing
    likelihood = config.likelihood or ("pixels" if is_plain else best_likelihood(run.train))
    # Crops are never aligned, and a few drawings also show too few of the ways that strokes bend.
    few_drawings = likelihood == "pixels" and run.images_per_class < FEW_IMAGES
    warp = Warp.MAX_SIZE if few_drawings else Warp.AFFINE_SIZE * (not config.binary)
    filled = within(4, round(2 + 0.9 * math.log(run.images_per_class)), 12)  # 10 for MNIST
    beside_warp = filled - 2
    has_room = warp + beside_warp <= (config.latent_size or math.inf)
    fits = has_room and min(run.shape[1:]) >= MIN_WARPED_SIDE
    config = fill(config, likelihood=likelihood, warp=warp * fits)
    if config.smoothing is None:
        smooths = config.warp and few_drawings and not config.binary
        config = fill(config, smoothing=best_smoothing(run.train) if smooths else 0.0)
    own = beside_warp if config.warp else filled
    own *= 1 if likelihood == "pixels" else PHOTO_LATENT
    return fill(config, latent_size=(config.warp or 0) + own + extra)


def union_size(config: Autoencoders) -> int:
    """The latent for a decoder of several classes, given that for one."""
    assert config.latent_size and config.warp is not None
    return config.warp + round(UNION_FACTOR * max(0, config.latent_size - config.warp))


def selector_size(config: Autoencoders, classes: int) -> int:
    """Four dimensions for each bit of a class's number, or none."""
    can_select = config.decoder == "trunk" and config.shared_encoder
    return 4 * fewest_bits(classes) * (can_select and classes > FEW_CLASSES)


def sized(
    config: Autoencoders,
    run: Run,
    group_sizes: Sequence[int],
    *,
    decoders: int | None = None,
) -> Blueprint:
    """With every remaining setting chosen, for groups of so many classes each.

    Each group has a decoder, unless `decoders` is given.
    """
    config, images = with_likelihood_and_latent(config, run), len(run.train.images)
    groups = len(group_sizes)
    selector = selector_size(config, len(run.classes)) * (groups > 1)
    growth = BANK_GROWTH * (config.decoder == "trunk")
    banks = sum(size**growth for size in group_sizes)
    least_bank = min(WARPED_BANK, int(WARPED_BANK_BUDGET / banks)) if config.warp else 0
    config = fill(
        config,
        prior_weight=_prior_weight(config, run),
        width=within(32, 16 * round(math.sqrt(run.images_per_class) / 12), 96),
        bank=within(max(16, least_bank), int(BANK_BUDGET / banks), 1000),
        updates=_updates(config, images, len(run.classes) if selector else groups),
        augment=augmentation(images, len(run.classes)),
        rivals=2 if config.is_attacked else 1,  # the nearest is often not the easiest to reach
    )
    layout = _layout(config, run, groups, decoders or groups, selector)
    layout |= {"bank_growth": growth, "graded_latents": config.decoder == "trunk"}
    if config.smoothing:
        layout["shortlist_factor"] = SMOOTHED_SHORTLIST
    elif config.likelihood == "pixels" and not config.binary:
        layout["start_factor"] = START_FACTOR
    if _attacks_photos(config):
        layout["contested_updates"] = ATTACKED_PHOTO_CONTESTS
    blueprint = Blueprint(config, {}, run.classes, run.shape)
    return blueprint.recording(NetworkSpec, SearchSpec, **layout)


def _attacks_photos(config: Autoencoders) -> bool:
    return config.is_attacked and config.likelihood != "pixels"


def _updates(config: Autoencoders, images: int, parts: int) -> int:
    """Enough for the images, and for each of the `parts`: decoders, or the templates they share."""
    most = MAX_DISCRIMINATIVE_UPDATES if config.discriminative else MAX_UPDATES
    for_images = min(images**0.9, most / (2 if config.warp else 1))  # a warp doubles their cost
    if _attacks_photos(config):
        for_images = min(for_images, ATTACKED_PHOTO_UPDATES)
    return within(300, 100 * round(max(for_images, UPDATES_PER_PART * parts) / 100), most)


def _prior_weight(config: Autoencoders, run: Run) -> float:
    if config.likelihood != "pixels":
        return FREE_GAIN_PRIOR
    weight = max(class_distance(*run.train), 0.01) ** 2 / NATS_BETWEEN_CLASSES
    weight *= BINARY_PRIOR if config.binary else 1
    weight *= WARPED_PRIOR if config.warp and run.images_per_class < FEW_IMAGES else 1
    return rounded(weight * (SMOOTHED_PRIOR if config.smoothing else 1))


def _layout(
    config: Autoencoders, run: Run, groups: int, decoders: int, selector: int
) -> dict[str, Any]:
    """Which layers the groups share, and how large the encoder is."""
    assert config.width and config.latent_size
    patch = max(2, math.ceil(max(run.shape[1:]) / GRID))
    features = math.prod(trunk_grid(run.shape, patch)) * NetworkSpec.features
    shared = decoders == 1 or decoders * config.width * features > WEIGHT_BUDGET
    encoder_inputs = encoder_cells(run.shape, patch) * NetworkSpec.encoder_channels
    separate_width = min(128, WEIGHT_BUDGET // (decoders * encoder_inputs))
    # Under a warp, a shared layer's bias is a group's whole template.
    is_template = config.warp and shared and decoders > 1
    layout = {
        "patch": patch,
        "shared_features": shared,
        "feature_bias_rate": NetworkSpec.template_rate if is_template else 1.0,
        "encoder_width": max(config.latent_size, 256 if config.shared_encoder else separate_width),
        # Under a warp, a latent's dimensions mean the same for all groups.
        "shared_head": bool(config.warp) and decoders > MAX_PRIVATE_HEADS,
        "shared_discriminator": config.shared_encoder
        and (decoders == groups or groups > MAX_PRIVATE_DISCRIMINATORS),
    }
    if selector:
        layout |= {"selector_size": selector, "encoder_channels": 48, "encoder_blocks": 1}
    return layout
