"""Images of classes that a model lacks: how many it rejects, and how many under attack."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.robustness.accuracy import wilson_interval
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, pgd
from anasyn.robustness.presets import Preset
from anasyn.robustness.threats import Threat
from anasyn.robustness.verifier import within
from anasyn.tensors import full_precision


@dataclass(frozen=True)
class RejectionAttack:
    """Arrays have one row per stranger."""

    threat: Threat
    accepted: NDArray[Any]
    """Whether the model accepts it as it is, or a verified change to it within the radius."""
    examples: NDArray[Any]
    """NCHW. The stranger itself stands in where no change was needed, or none was found."""
    certificates: NDArray[Any] | None
    """For an atlas, the radius within which it provably stays rejected."""

    def summary(self) -> dict[str, Any]:
        share, proved = float(self.accepted.mean()), None
        if self.certificates is not None:
            proved = float((self.certificates > self.threat.epsilon).mean())
        return {
            "norm": self.threat.norm,
            "epsilon": self.threat.epsilon,
            "images": len(self.accepted),
            "accepted": share,
            "interval": wilson_interval(share, len(self.accepted)),
            "proved_rejected": proved,
        }


@dataclass(frozen=True)
class Strangers:
    """Arrays have one row per image, in the order of the data."""

    indices: NDArray[Any]
    labels: NDArray[Any]
    predictions: NDArray[Any]
    novelty: NDArray[Any]
    auroc: float
    """The chance that a stranger has more novelty than an image of a known class."""
    attacks: list[RejectionAttack]

    @property
    def caught(self) -> float:
        return float((self.novelty > 0).mean())

    def summary(self) -> dict[str, Any]:
        return {
            "classes": np.unique(self.labels).tolist(),
            "images": len(self.labels),
            "auroc": self.auroc,
            "caught": self.caught,
            "interval": wilson_interval(self.caught, len(self.labels)),
            "attacks": [attack.summary() for attack in self.attacks],
        }


def attack_rejection(
    model: Classifier, images: Tensor, threat: Threat, preset: Preset
) -> tuple[Tensor, Tensor]:
    """Which of these flat images can be got accepted, and the examples.

    PGD lowers the novelty that an image would have as each of its leading classes in turn. Only
    the model's real verdict counts.
    """
    norm, examples = NORMS[threat.norm](model.shape), images.clone()

    def novelty(class_ids: Tensor, points: Tensor) -> Tensor:
        with full_precision(points):
            return model.rejector.novelty(model.pipeline(points).values, points, class_ids)

    clean = model.classify(images.unflatten(1, model.shape))
    accepted = torch.tensor(~clean.rejected, device=images.device)
    leading = torch.tensor(clean.energies, device=images.device).argsort(dim=1)
    for class_ids in leading.T[: preset.rivals]:
        if len(rows := (~accepted).nonzero()[:, 0]) == 0:
            break
        margin, threshold = partial(novelty, class_ids[rows]), model.pipeline.threshold
        settings = norm, threat.epsilon, preset.steps
        walked = pgd(partial(differentiate, margin), images[rows], *settings, threshold=threshold)
        for points in (walked.points, walked.last):
            rejected = model.classify(points.unflatten(1, model.shape)).rejected
            inside = within(norm.size(points.double() - images[rows].double()), threat.epsilon)
            won = inside & torch.tensor(~rejected, device=images.device)
            examples[rows[won]], accepted[rows[won]] = points[won], True
    return accepted.cpu(), examples.unflatten(1, model.shape).cpu()


def rejection_certificates(model: Classifier, images: Tensor, norm: str) -> NDArray[Any] | None:
    """The largest balls of that norm that fit inside the proved ones of L2."""
    if norm not in model.pipeline.certified_norms:
        return None
    radii: NDArray[Any] = model.certify_rejection(images)
    return radii / model.shape.pixels**0.5 if norm == "linf" else radii
