"""Set a trained model's calibration from held-out images. No weight changes."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.base import Classifier
from anasyn.classifiers.calibration import Calibration

KEPT_SHARE = 0.995
"""The share of ordinary images that the threshold should not reject."""
SCALE_PRIOR = 200.0
"""Keeps binary ABS's log scales near 0 when there are few images to set them from."""


def calibrate(
    model: Classifier, images: Tensor, targets: Tensor, *, scales: bool = False
) -> Calibration:
    """Fit the threshold, the temperature and, if asked, one energy scale per class."""
    energies = torch.tensor(model.classify(images).energies).double()
    energies /= torch.tensor(model.calibration.scales or 1.0)
    weights = 1 / targets.bincount()[targets].double()  # a uniform prior over classes
    weights /= weights.sum()
    calibration = _fit(energies, targets, weights)
    if not scales:
        return calibration
    factors = _scales(energies / calibration.temperature, targets, weights)
    return replace(_fit(energies * factors, targets, weights), scales=tuple(factors.tolist()))


def _fit(energies: Tensor, targets: Tensor, weights: Tensor) -> Calibration:
    """The threshold, and then the most likely temperature on a grid.

    As in Platt scaling, the labels are smoothed by one image's worth. Otherwise a set with no
    mistakes would drive the temperature to zero.
    """
    threshold, smoothing = _threshold(energies.amin(dim=1)), 1 / (len(targets) + 2)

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
