"""Measures of clean accuracy: intervals, calibration, and the nodes of a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.grouping.trees import Node

CALIBRATION_BINS = 15
"""As in Guo et al."""


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    from scipy.stats import binomtest

    low, high = binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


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
    nodes: Sequence[Node], classes: NDArray[Any], class_ids: NDArray[Any], answers: NDArray[Any]
) -> list[NodeAccuracy]:
    """An answer is a leaf, so it tells which way the image went at every node on its path."""
    results = []
    for depth, (left, right) in nodes:
        sides = np.zeros(len(classes), dtype=int)
        sides[list(left)], sides[list(right)] = -1, 1
        agreement = sides[class_ids] * sides[answers]
        images = int(np.count_nonzero(agreement))
        accuracy = float((agreement > 0).sum() / images) if images else None
        names = (classes[list(side)].tolist() for side in (left, right))
        results.append(NodeAccuracy(depth, next(names), next(names), images, accuracy))
    return results
