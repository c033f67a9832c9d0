"""Set a trained model's rejector, and binary ABS's scales, from held-out images."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.calibration import KEPT_SHARE, Judged, balanced_weights, fit_rejector
from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.judging import judged, score_for
from anasyn.classifiers.novelty import Novelty
from anasyn.progress import track
from anasyn.seeds import stream
from anasyn.training.methods import METHODS
from anasyn.training.run import Run

SHORTLIST = 12
"""Classes that rank lower than this in the bank hold no probability worth a search."""
SCALE_PRIOR = 200.0
"""Keeps binary ABS's log scales near 0 when there are few images to set them from."""
FOLDS = 3
"""Each trains for that share of the updates, so cross-validation doubles the training at most."""
MIN_FOLD_UPDATES = 50
"""A shorter run says nothing of a full one."""
ENOUGH_HELD_OUT = 300
"""The threshold then rests on three images."""
RARE_HELD_OUT, RARE_SHARE = 5, 0.25
"""A class is rare if it has fewer held-out images than this, and this share of the mean size."""


def calibrate(model: Classifier, run: Run) -> None:
    if (scales := model.pipeline.fitted_scales) is not None:
        held = _held_out(model, run)[1]
        temperature = fit_rejector(Novelty(len(run.classes), run.shape), held).temperature
        scales.copy_(_scales(held.energies.double() / temperature, held.class_ids))
    score, held = _held_out(model, run)
    folds, also_kept = [] if run.is_trial else _cross_validated(model, run, scales), None
    if not folds and len(held.energies) < 1 / (1 - KEPT_SHARE):  # a few can all be easy
        rows = torch.randperm(len(run.train.images), generator=stream(run.seed, "threshold"))
        rows = rows[: round(1 / (1 - KEPT_SHARE))]
        also_kept = judged(_quick(model), score, run.train.images[rows], run.train.class_ids[rows])
    limit = model.pipeline.max_threshold
    rejector = fit_rejector(score, held, folds=folds, also_kept=also_kept, max_threshold=limit)
    model.rejector = rejector.to(model.device).eval()


def _held_out(model: Classifier, run: Run) -> tuple[Novelty, Judged]:
    score, (images, class_ids) = score_for(*run.train, len(run.classes)), run.validation
    return score, judged(_quick(model), score, images[:], class_ids, run.progress)


def _quick(model: Classifier) -> Classifier:
    is_slow = len(model.classes) > SHORTLIST and getattr(model.config, "shortlist", None) == "all"
    return model.with_search(shortlist=SHORTLIST) if is_slow else model


def _cross_validated(model: Classifier, run: Run, scales: Tensor | None) -> list[Judged]:
    """Every image, as judged by a briefly trained model, if the held-out ones are too few."""
    sizes = run.train.class_ids.bincount()
    held = run.validation.class_ids.bincount(minlength=len(sizes))
    rare = (held < RARE_HELD_OUT) & (sizes < RARE_SHARE * run.images_per_class)
    updates = math.ceil(vars(model.config)["updates"] / FOLDS)
    if (held.sum() >= ENOUGH_HELD_OUT and not rare.any()) or 0 < updates < MIN_FOLD_UPDATES:
        return []
    config, results = replace(model.config, **{"updates": updates}), []
    for fold in track(run.folds(FOLDS), "Cross-validating", show=run.progress):
        brief = Classifier(METHODS[type(config)](config, fold), run.device)
        if (own_scales := brief.pipeline.fitted_scales) is not None and scales is not None:
            own_scales.copy_(scales)
        results.append(_held_out(brief, fold)[1])
    return results


def _scales(energies: Tensor, class_ids: Tensor) -> Tensor:
    """The factors on each class's energy, with a geometric mean of 1, that fit the labels best."""
    logarithms = energies.new_zeros(energies.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([logarithms], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = -energies * (logarithms - logarithms.mean()).exp()
        losses = F.cross_entropy(logits, class_ids, reduction="none")
        total = losses @ balanced_weights(class_ids) * len(class_ids)
        total = total + SCALE_PRIOR * logarithms.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return (logarithms - logarithms.mean()).exp().detach()
