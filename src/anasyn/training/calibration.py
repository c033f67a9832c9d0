"""Set a trained model's calibration from held-out images. No weight changes."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.base import Classifier
from anasyn.classifiers.calibration import Calibration
from anasyn.generators.likelihoods import FreeGain
from anasyn.seeds import stream
from anasyn.training.run import Run

KEPT_SHARE = 0.99
"""The share of ordinary images that the threshold should not reject."""
ENOUGH_IMAGES = round(1 / (1 - KEPT_SHARE))
MOST_UNDRAWN = 0.9
SCALE_PRIOR = 200.0
"""Keeps binary ABS's log scales near 0 when there are few images to set them from."""


def calibrate(model: Classifier, run: Run, *, scales: bool = False) -> Calibration:
    """Fit the threshold, the temperature and, if asked, one energy scale per class."""

    def energies_of(images: Tensor) -> Tensor:
        energies = torch.tensor(model.classify(images).energies).double()
        return energies / torch.tensor(model.calibration.scales or 1.0)

    images, targets = run.validation
    energies = energies_of(images[:])
    # A handful of held-out images can all be easy. Training images then keep the threshold up.
    count = ENOUGH_IMAGES if len(images) < ENOUGH_IMAGES else 0
    chosen = torch.randperm(len(run.train.images), generator=stream(run.seed, "threshold"))[:count]
    samples = [energies, *([energies_of(run.train.images[chosen])] if count else [])]
    weights = 1 / targets.bincount()[targets].double()  # a uniform prior over classes
    weights /= weights.sum()

    def fit(factors: Tensor | float) -> Calibration:
        threshold = max(_threshold((sample * factors).amin(dim=1)) for sample in samples)
        if isinstance(model.likelihood, FreeGain):  # a gain of zero draws any image this well
            threshold = min(threshold, MOST_UNDRAWN * FreeGain.LENGTH**2)
        return _with_temperature(threshold, energies * factors, targets, weights)

    if not scales:
        return fit(1.0)
    factors = _scales(energies / fit(1.0).temperature, targets, weights)
    return replace(fit(factors), scales=tuple(factors.tolist()))


def _with_temperature(
    threshold: float, energies: Tensor, targets: Tensor, weights: Tensor
) -> Calibration:
    """The most likely temperature, on a grid.

    As in Platt scaling, the labels are smoothed by one image's worth. Otherwise a set with no
    mistakes would drive the temperature to zero.
    """
    smoothing = 1 / (len(targets) + 2)

    def loss(calibration: Calibration) -> float:
        logits = calibration.floored_logits(energies)
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return float(losses @ weights)

    return min((Calibration(2 ** (step / 8), threshold) for step in range(-96, 65)), key=loss)


def _scales(energies: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    logarithms = energies.new_zeros(energies.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([logarithms], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = -energies * (logarithms - logarithms.mean()).exp()
        total = F.cross_entropy(logits, targets, reduction="none") @ weights * len(targets)
        total = total + SCALE_PRIOR * logarithms.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return (logarithms - logarithms.mean()).exp().detach()


def _threshold(best: Tensor) -> float:
    """The conformal quantile. With too few images for one, extend an exponential tail."""
    rank = math.ceil((len(best) + 1) * KEPT_SHARE)
    if rank <= len(best):
        return float(best.kthvalue(rank).values)
    missing = -math.log((len(best) + 1) * (1 - KEPT_SHARE))
    spread = max(float(best.std(correction=0)), float(best.mean()) / 4)
    return float(best.max()) + missing * spread
