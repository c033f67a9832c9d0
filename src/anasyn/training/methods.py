"""The one table of methods: how each chooses its settings, and trains."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anasyn.classifiers.files import SavedModel
from anasyn.configs import ABS, EABS, Atlas, Code, Config, Flat, Latent, Tree
from anasyn.grouping import codes, trees
from anasyn.training.atlas import train_atlas
from anasyn.training.autoencoders import train_autoencoders
from anasyn.training.defaults import fill, within
from anasyn.training.groupings import choose_code, choose_tree
from anasyn.training.run import Run
from anasyn.training.sizes import selector_size, sized, union_size, with_likelihood_and_latent


def train_flat(config: Flat, run: Run) -> SavedModel:
    return train_autoencoders(sized(config, run, [1] * len(run.classes)), run)


def train_tree(config: Tree, run: Run) -> SavedModel:
    tree = choose_tree(config, run)
    config = replace(config, splits=trees.named(tree, run.classes))
    chosen = with_likelihood_and_latent(config, run)
    chosen = fill(chosen, shallow_latent_size=union_size(chosen), beam=_beam(len(run.classes)))
    blueprint = sized(chosen, run, [len(s) for node in trees.list_nodes(tree) for s in node.sides])
    return train_autoencoders(blueprint, run.expecting("the tree", config.splits))


def _beam(classes: int) -> int:
    """Each depth is a chance to lose the way. Three keep 2,048 classes to 60 searches."""
    return within(1, codes.fewest_bits(classes) - 3, 3)


def train_code(config: Code, run: Run) -> SavedModel:
    codebook = choose_code(config, run)
    config = replace(config, codebook=codes.spelled(codebook, run.classes), bits=codebook.shape[1])
    chosen = with_likelihood_and_latent(config, run)
    chosen = replace(chosen, latent_size=config.latent_size or union_size(chosen))
    blueprint = sized(chosen, run, [len(s) for sides in codes.sides_of(codebook) for s in sides])
    return train_autoencoders(blueprint, run.expecting("the code", config.codebook))


def train_latent(config: Latent, run: Run) -> SavedModel:
    classes = len(run.classes)
    config = fill(config, width=within(64, 16 * round(math.sqrt(len(run.train.images)) / 12), 256))
    # Two dimensions for each bit of a class's number leave room for the classes' regions.
    extra = 0 if selector_size(config, classes) else 2 * codes.fewest_bits(classes) - 2
    chosen = with_likelihood_and_latent(config, run, extra=extra)
    return train_autoencoders(sized(chosen, run, [1] * classes, decoders=1), run)


METHODS: dict[type[Config], Callable[[Any, Run], SavedModel]] = {
    ABS: train_flat,
    EABS: train_flat,
    Tree: train_tree,
    Code: train_code,
    Latent: train_latent,
    Atlas: train_atlas,
}
