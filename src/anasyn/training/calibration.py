"""Set a trained model's rejector, and binary ABS's scales, from held-out images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.rejector import ENOUGH_IMAGES, Rejector, balanced_weights
from anasyn.seeds import stream
from anasyn.training.run import Run

SHORTLIST = 12
"""Classes that rank lower than this in the bank hold no probability worth a search."""
SCALE_PRIOR = 200.0
"""Keeps binary ABS's log scales near 0 when there are few images to set them from."""


def calibrate(model: Classifier, run: Run) -> None:
    judge = model
    if len(run.classes) > SHORTLIST and getattr(model.config, "shortlist", None) == "all":
        judge = model.with_search(shortlist=SHORTLIST)
    images, class_ids = run.validation
    samples = [images[:]]
    if len(images) < ENOUGH_IMAGES:  # a few can all be easy, so training images keep the bar up
        order = torch.randperm(len(run.train.images), generator=stream(run.seed, "threshold"))
        samples.append(run.train.images[order[:ENOUGH_IMAGES]])
    results = (judge.classify(some, progress=run.progress) for some in samples)
    held, *others = (torch.tensor(result.energies) for result in results)

    def fitted(scales: Tensor | float) -> Rejector:
        scaled, limit = (some * scales for some in others), model.pipeline.max_threshold
        return Rejector.fit(held * scales, class_ids, *scaled, max_threshold=limit)

    rejector = fitted(1.0)
    if (scales := model.pipeline.fitted_scales) is not None:
        scales.copy_(_scales(-rejector.logits(held.double()), class_ids))
        rejector = fitted(scales.cpu())
    model.rejector = rejector.to(model.device).eval()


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
