"""What an evaluation found."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from anasyn.robustness.accuracy import NodeAccuracy, calibration_error, wilson_interval
from anasyn.robustness.checks import Check
from anasyn.robustness.strangers import Strangers
from anasyn.robustness.threats import Threat

CURVE_POINTS = 21


@dataclass(frozen=True)
class Robustness:
    """The worst case, image by image, over all attacks on one threat."""

    threat: Threat
    distances: NDArray[Any]
    """To the closest verified example: 0 if misclassified, infinite if none was found."""
    examples: NDArray[Any]
    """NCHW. The clean image stands in where none was found."""
    answers: NDArray[Any]
    """The label that the model gives each example."""
    broken_by: NDArray[Any]
    """The first attack to succeed within the radius, `misclassified`, or `none`."""
    checks: list[Check]
    estimates: NDArray[Any] | None
    """ABS's L2 radius estimate of each image, 0 if misclassified. It is not a certificate."""
    certificates: NDArray[Any] | None
    """An atlas's proved radius for each image, 0 if misclassified."""

    @property
    def robust(self) -> NDArray[Any]:
        return np.asarray(self.broken_by == "none")

    @property
    def robust_accuracy(self) -> float:
        """An upper bound on the truth: a better attack could only lower it."""
        return float(self.robust.mean())

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.robust_accuracy, len(self.distances))

    @property
    def proved_accuracy(self) -> float | None:
        """A lower bound on the truth: no attack can go below it."""
        return self.proved_at(self.threat.epsilon)

    def proved_at(self, radius: float) -> float | None:
        return None if self.certificates is None else float((self.certificates > radius).mean())

    @property
    def median_distance(self) -> float:
        return float(np.median(self.distances))

    @property
    def flagged(self) -> bool:
        return any(check.flagged for check in self.checks)

    def arrays(self) -> dict[str, Any]:
        """The fields that have one row per image."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def reordered(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: array[rows] for name, array in self.arrays().items()})

    def accuracy_at(self, radius: float) -> float:
        """Away from the threat's own radius this rests on the minimum-norm attacks alone."""
        if radius == self.threat.epsilon:
            return self.robust_accuracy
        return float((self.distances > radius).mean())

    def summary(self) -> dict[str, Any]:
        radii = np.linspace(0, 2 * self.threat.epsilon, CURVE_POINTS).tolist()
        median = self.median_distance
        summary = {
            "norm": self.threat.norm,
            "epsilon": self.threat.epsilon,
            "images": len(self.distances),
            "robust_accuracy": self.robust_accuracy,
            "interval": self.interval,
            "proved_accuracy": self.proved_accuracy,
            "median_distance": median if math.isfinite(median) else None,
            "broken_by": dict(Counter(self.broken_by[~self.robust].tolist())),
            "curve": [
                {"radius": r, "accuracy": self.accuracy_at(r), "proved": self.proved_at(r)}
                for r in radii
            ],
            "checks": [asdict(check) for check in self.checks],
        }
        if self.estimates is not None:
            summary["radius_estimate"] = {
                "median": float(np.median(self.estimates)),
                "attacks_inside": int((self.distances < self.estimates).sum()),
            }
        return summary


@dataclass(frozen=True)
class Evaluation:
    """Arrays have one row per image of the sample, in the order of the data."""

    indices: NDArray[Any]
    """Where each image stands in the data that was passed in."""
    images: NDArray[Any]
    labels: NDArray[Any]
    predictions: NDArray[Any]
    confidences: NDArray[Any] | None
    """None, like the next three, for a module that is not an anasyn classifier."""
    rejected: NDArray[Any] | None
    novelty: NDArray[Any] | None
    searches_per_image: float | None
    images_per_second: float
    seen_left_out: int
    """The images given that were left out, because the model was trained on them."""
    seen_scored: int | None
    """Such images that were scored all the same. None if the model cannot tell."""
    nodes: list[NodeAccuracy]
    """A tree's, depth by depth."""
    attacks: list[Robustness]
    unknown: Strangers | None = None
    """The images of classes that the model lacks, which no other field counts."""

    @property
    def accuracy(self) -> float:
        return float((self.predictions == self.labels).mean())

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.accuracy, len(self.labels))

    def summary(self) -> dict[str, Any]:
        """The document that `anasyn evaluate --json` prints."""
        right, confidences = self.predictions == self.labels, self.confidences
        return {
            "images": len(self.labels),
            "seen_left_out": self.seen_left_out,
            "seen_scored": self.seen_scored,
            "accuracy": self.accuracy,
            "interval": self.interval,
            "rejected": None if self.rejected is None else float(self.rejected.mean()),
            "calibration_error": None
            if confidences is None
            else calibration_error(confidences, right),
            "searches_per_image": self.searches_per_image,
            "images_per_second": self.images_per_second,
            "attacks": [attack.summary() for attack in self.attacks],
            "unknown": self.unknown and self.unknown.summary(),
        } | ({"nodes": [asdict(node) for node in self.nodes]} if self.nodes else {})
