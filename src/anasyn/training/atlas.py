"""Train an atlas, and first choose its lens by short trials."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anasyn import processes
from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas, as_flags
from anasyn.progress import notify
from anasyn.training.lens import default_updates, train_lens
from anasyn.training.run import Run
from anasyn.training.subspace import train_subspace

TRIAL_UPDATES, TRIAL_SHARE = 300, 1 / 15
"""A trial has this many updates or, if that is more, this share of the final run's."""
MIN_JUDGED = 100
"""With fewer held-out images, a trial is repeated on other splits."""
TOLERANCE = 0.01
"""Of accuracy, which may be given up for wider proofs."""
RADIUS_WEIGHTS = (0.3, 1.5)
"""Tried in turn, with blended pooling, for as long as the accuracy holds."""


def train_atlas(config: Atlas, run: Run) -> SavedModel:
    if config.lens == "auto":
        config = choose_lens(config, run)
        run = run.expecting("the lens", config)
    return (train_subspace if config.lens == "subspace" else train_lens)(config, run)


class Trial(NamedTuple):
    config: Atlas
    radii: NDArray[Any]
    """Of the held-out images, and -1 for a wrong answer."""

    @property
    def wins(self) -> NDArray[Any]:
        """1 for each image that is right and, if a radius is asked for, proved."""
        return (self.radii >= (self.config.radius or 0)).astype(float)

    @property
    def mean_radius(self) -> float:
        return float(self.radii.clip(min=0).mean())

    def clearly_beaten_by(self, wins: NDArray[Any]) -> bool:
        """By 1.5 standard errors of the paired difference, held to between 3 and 10 points."""
        gains = wins - self.wins
        return bool(gains.mean() > np.clip(1.5 * np.linalg.norm(gains) / len(gains), 0.03, 0.1))


def choose_lens(config: Atlas, run: Run) -> Atlas:
    """One setting at a time, of those that the user left open."""
    only_trained = any(getattr(config, name) is not None for name in Atlas.lens_settings)
    if config.likelihood or config.start or (config.updates == 0 and not only_trained):
        return replace(config, lens="subspace")  # no other has those, or is of use untrained
    lenses = ["shapes", "textures", "linear", *["subspace"] * (not only_trained)]
    trials = Trials(config, run)
    best = trials.best_of(*({"lens": lens} for lens in lenses))
    if best.config.lens != "subspace":
        # Each of these gives up an invariance, so a lucky trial must not be enough.
        for name, value in {"light": True, "augment": 0.0}.items():
            if getattr(config, name) is None and best.clearly_beaten_by(np.ones(len(best.radii))):
                rival = trials.run(best.config, {name: value})
                if best.clearly_beaten_by(rival.wins):
                    best, trials.contenders = rival, [rival]
    has_pooling = best.config.lens in ("shapes", "textures")
    if has_pooling and config.radius is None and config.radius_weight is None:
        for weight in RADIUS_WEIGHTS:
            changes = {"pooling": config.pooling or "blend", "radius_weight": weight}
            if (wider := trials.best_of(changes, base=best.config)) is best:
                break
            best = wider
    chosen = processes.from_main(lambda: best.config)
    if run.progress:
        notify(f"Chose {_described(chosen, config)}.")
    return chosen


class Trials:
    """Short runs, judged on images held out of them."""

    def __init__(self, config: Atlas, run: Run) -> None:
        self.config, self.progress, self.contenders = config, run.progress, list[Trial]()
        self.folds = run.folds(MIN_JUDGED)
        updates = config.updates or default_updates(len(run.train.images))
        self.updates = max(
            min(updates // 3, TRIAL_UPDATES) // len(self.folds), int(TRIAL_SHARE * updates), 1
        )
        if self.progress:
            count = sum(len(fold.validation.images) for fold in self.folds)
            notify(f"Trying some lenses briefly, each on {count:,} images that it has not seen:")

    def best_of(self, *changes: dict[str, Any], base: Atlas | None = None) -> Trial:
        """Of all contenders so far: the most proved, or the widest of the most accurate."""
        self.contenders += [self.run(base or self.config, some) for some in changes]
        scores = [trial.wins.mean() for trial in self.contenders]
        least = max(scores) - (TOLERANCE if self.config.radius is None else 0) - 1e-9
        close = (t for t, score in zip(self.contenders, scores, strict=True) if score >= least)
        return max(close, key=lambda trial: trial.mean_radius)

    def run(self, base: Atlas, changes: dict[str, Any]) -> Trial:
        config, radii = replace(base, **changes), []
        # An update of the subspace takes about three times as many images.
        updates = math.ceil(self.updates / 3) if config.lens == "subspace" else self.updates
        for fold in self.folds:
            model = Classifier(train_atlas(replace(config, updates=updates), fold), fold.device)
            images, class_ids = fold.validation.images[:], fold.validation.class_ids.numpy()
            right = model.predict(images) == fold.classes[class_ids]
            radii.append(np.where(right, model.certify(images), -1))
        trial = Trial(config, np.concatenate(radii))
        if self.progress:
            proved = f", {trial.wins.mean():.1%} proved" * bool(config.radius)
            notify(
                f"  {_described(config, self.config)}: {(trial.radii >= 0).mean():.1%} right"
                f"{proved}, mean radius {trial.mean_radius:.2g}"
            )
        return trial


def _described(config: Atlas, asked: Atlas) -> str:
    return as_flags({name: v for name, v in vars(config).items() if v != getattr(asked, name)})
