"""Short runs of an atlas, judged on images that were held out of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas, as_flags
from anasyn.data.images import to_unit
from anasyn.progress import notify
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, over_best_other, pgd
from anasyn.robustness.threats import Threat
from anasyn.training.defaults import training_threat
from anasyn.training.lens import default_updates
from anasyn.training.run import Examples, Run

TRIAL_UPDATES, TRIAL_SHARE = 300, 1 / 15
"""A trial has this many updates or, if that is more, this share of the final run's."""
MIN_JUDGED = 100
"""A small set has a quarter held out of each trial, and further quarters up to this many."""
TOLERANCE = 0.01
"""Of accuracy, which may be given up for wider proofs."""
ATTACK_STEPS = 5
"""Enough to rank two lenses, and for nothing else."""
MAX_WORSE_MIRRORED = 0.75
"""The share of a class's images that it may draw better than their mirror images. By chance, it
is a half."""


class Trial(NamedTuple):
    config: Atlas
    models: list[Classifier]
    """One for each fold."""
    radii: NDArray[Any]
    """Of the held-out images, and -1 for a wrong answer."""
    wins: NDArray[Any]
    """1 for each image that is right, and stays so within any radius that is asked for."""

    @property
    def mean_radius(self) -> float:
        return float(self.radii.clip(min=0).mean())

    def clearly_beaten_by(self, wins: NDArray[Any]) -> bool:
        """By 1.5 standard errors of the paired difference, held to between 3 and 10 points."""
        gains = wins - self.wins
        return bool(gains.mean() > np.clip(1.5 * np.linalg.norm(gains) / len(gains), 0.03, 0.1))


def best_of(trials: Sequence[Trial]) -> Trial:
    """The one with the most wins or, if no radius is asked for, the widest of the most accurate."""
    has_goal = trials[0].config.radius is not None or trials[0].config.is_attacked
    least = max(trial.wins.mean() for trial in trials) - (0 if has_goal else TOLERANCE) - 1e-9
    close = (trial for trial in trials if trial.wins.mean() >= least)
    return max(close, key=lambda trial: trial.mean_radius)


class Trials:
    def __init__(self, config: Atlas, run: Run, train: Callable[[Atlas, Run], SavedModel]) -> None:
        self.config, self.progress, self.train = config, run.progress, train
        self.folds = [run.as_trial()]
        if len(run.validation.images) < 4 * MIN_JUDGED:
            self.folds = run.folds(4)[: math.ceil(4 * MIN_JUDGED / len(run.data))] or self.folds
        updates = config.updates or default_updates(config, len(run.train.images))
        self.updates = max(
            min(updates // 3, TRIAL_UPDATES) // len(self.folds), int(TRIAL_SHARE * updates), 1
        )
        if self.progress:
            count = sum(len(fold.validation.images) for fold in self.folds)
            notify(f"Trying some lenses briefly, each on {count:,} images that it has not seen:")

    def run(self, base: Atlas, **changes: Any) -> Trial:
        config = replace(base, **changes)
        # An update of the subspace takes about three times as many images.
        updates = math.ceil(self.updates / 3) if config.lens == "subspace" else self.updates
        brief = replace(config, updates=updates)
        models = [Classifier(self.train(brief, fold), fold.device) for fold in self.folds]
        judged = (_judged(m, config, f.validation) for m, f in zip(models, self.folds, strict=True))
        trial = Trial(config, models, *map(np.concatenate, zip(*judged, strict=True)))
        if self.progress:
            goal = "proved" if config.radius else "under attack" if config.is_attacked else ""
            notify(
                f"  {self.described(config)}: {(trial.radii >= 0).mean():.1%} right"
                + f", {trial.wins.mean():.1%} {goal}" * bool(goal)
                + f", mean radius {trial.mean_radius:.2g}"
            )
        return trial

    def is_symmetric(self, trial: Trial) -> bool:
        """Whether every class draws the mirror images of its images as well as those themselves."""
        worse, owners = [], []
        for model, fold in zip(trial.models, self.folds, strict=True):
            images, class_ids = fold.validation.images[:], fold.validation.class_ids.numpy()
            plain, mirrored = (model.classify(some).energies for some in (images, images.flip(3)))
            worse.append((mirrored > plain)[np.arange(len(images)), class_ids])
            owners.append(class_ids)
        class_ids, classes = np.concatenate(owners), len(self.folds[0].classes)
        counts = np.bincount(class_ids, minlength=classes)
        failures = np.bincount(class_ids, np.concatenate(worse), classes)
        return bool((failures < MAX_WORSE_MIRRORED * counts).all())

    def described(self, config: Atlas) -> str:
        return as_flags({k: v for k, v in vars(config).items() if v != getattr(self.config, k)})


def _judged(model: Classifier, config: Atlas, held: Examples) -> tuple[NDArray[Any], NDArray[Any]]:
    """A trial's `radii` and `wins`."""
    images, class_ids = held.images[:], held.class_ids
    right = model.predict(images) == model.classes[class_ids.numpy()]
    radii = np.where(right, model.certify(images), -1)
    wins = radii >= (config.radius or 0)
    if (threat := training_threat(config)) and not config.radius:
        batches = images.split(model.batch_size), class_ids.split(model.batch_size)
        stands = map(partial(_stands_attack, model, threat), *batches)
        wins &= torch.cat(list(stands)).cpu().numpy()
    return radii, wins.astype(float)


def _stands_attack(model: Classifier, threat: Threat, images: Tensor, class_ids: Tensor) -> Tensor:
    def margins(images: Tensor) -> Tensor:
        return over_best_other(-model.pipeline(images).values, class_ids.to(model.device))

    flat, margin = to_unit(images).flatten(1).to(model.device), partial(differentiate, margins)
    norm = NORMS[threat.norm](model.shape)
    return pgd(margin, flat, norm, threat.epsilon, ATTACK_STEPS).margins > 0
