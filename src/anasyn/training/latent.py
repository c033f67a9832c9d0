"""Train the shared latent space."""

import math

import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.latent import LatentClassifier
from anasyn.configs import Latent
from anasyn.generators.shared import SharedGenerator, class_means
from anasyn.grouping.groups import Grouping
from anasyn.training.autoencoders import resolve, train_generator
from anasyn.training.calibration import calibrate
from anasyn.training.defaults import fill, within
from anasyn.training.objectives import AutoencoderObjective
from anasyn.training.run import Run


def train_latent(config: Latent, run: Run) -> LatentClassifier:
    classes = len(run.classes)
    config = fill(
        config,
        width=within(64, 16 * round(math.sqrt(len(run.train.images)) / 12), 256),
    )
    config = resolve(config, run, classes)
    generator = LatentClassifier.untrained(config, run.classes, run.shape, run.seed)
    generator.means[:] = class_means(classes, generator.latent_size, config.separation)
    train_generator(generator, config, run, Grouping.flat(classes), SharedLatentObjective)
    model = LatentClassifier(config, run.classes, generator)
    model.calibration = calibrate(model, run)
    return model


class SharedLatentObjective(AutoencoderObjective):
    """Adds the thesis's discriminative loss, whose logits are log p(z | y).

    The loss on searched energies, if it is on, trains through the search: the best latent in a
    wrong region must redraw the image badly.
    """

    generator: SharedGenerator

    @property
    def encoder_starts(self) -> bool:
        """Never: its one latent would stand for the rival's region too."""
        return False

    def _on_latents(self, latents: Tensor, samples: Tensor, groups: Tensor) -> Tensor:
        logits = self.generator.log_likelihoods(latents + self.generator.means[groups, None])
        misplaced = F.cross_entropy(logits.flatten(0, 1), groups.repeat_interleave(logits.shape[1]))
        return (
            super()._on_latents(latents, samples, groups) + self.DISCRIMINATIVE_WEIGHT * misplaced
        )
