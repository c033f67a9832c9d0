"""Measures of clean accuracy: intervals, calibration, and the nodes of a tree."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.grouping.trees import Node

Z = 1.959964
CALIBRATION_BINS = 15


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    pull = Z**2 / count
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    centre = share + pull / 2
    return max(0.0, (centre - spread) / (1 + pull)), min(1.0, (centre + spread) / (1 + pull))


def paired_difference(
    first: NDArray[Any], second: NDArray[Any]
) -> tuple[float, tuple[float, float]]:
    """By how much more often `first` is true than `second`, on the same images; its 95% interval.

    Half an image is added to each of the four outcomes (Agresti and Min 2005).
    """
    count = len(first) + 2
    wins, losses = ((only.sum() + 0.5) / count for only in (first & ~second, second & ~first))
    spread = Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return float(first.mean() - second.mean()), (wins - losses - spread, wins - losses + spread)


def calibration_error(confidences: NDArray[Any], right: NDArray[Any]) -> float:
    """The mean gap between confidence and accuracy, over bins of confidence (Guo et al. 2017)."""
    bins = np.ceil(confidences * CALIBRATION_BINS).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


@dataclass(frozen=True)
class NodeAccuracy:
    """Over the images that the node's parent sent to it rightly."""

    depth: int
    left: list[Any]
    right: list[Any]
    images: int
    accuracy: float | None


def node_accuracies(
    nodes: list[Node], classes: NDArray[Any], targets: NDArray[Any], answers: NDArray[Any]
) -> list[NodeAccuracy]:
    """An answer is a leaf, so it tells which way the image went at every node on its path."""
    results = []
    for depth, (left, right) in nodes:
        sides = np.zeros(len(classes), dtype=int)
        sides[list(left)], sides[list(right)] = -1, 1
        agreement = sides[targets] * sides[answers]
        images = int(np.count_nonzero(agreement))
        accuracy = float((agreement > 0).sum() / images) if images else None
        names = (classes[list(side)].tolist() for side in (left, right))
        results.append(NodeAccuracy(depth, next(names), next(names), images, accuracy))
    return results
