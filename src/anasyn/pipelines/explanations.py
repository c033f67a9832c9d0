"""Why an image got its label."""

import math
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray


@dataclass(frozen=True)
class Redrawing:
    """The best drawing of an image by one class, or by a group of classes."""

    classes: list[Any]
    energy: float
    picture: NDArray[Any]
    """(channels, height, width) in [0, 1]."""


Contest = tuple[Redrawing, Redrawing]


@dataclass(frozen=True)
class Decision:
    """A node of a tree, or a bit of a code."""

    sides: Contest
    likelihoods: tuple[float, float]
    """Of the two sides, scaled to add up to 1."""

    @classmethod
    def of(cls, sides: Contest, temperature: float) -> Self:
        lead = math.tanh((sides[1].energy - sides[0].energy) / (2 * temperature))
        return cls(sides, ((1 + lead) / 2, (1 - lead) / 2))


@dataclass(frozen=True)
class Explanation:
    image: NDArray[Any]
    """As the model saw it: (channels, height, width) in [0, 1]."""
    label: Any
    confidence: float
    rejected: bool
    reconstructions: list[Redrawing]
    """By the leading classes, the predicted one first."""
    decisions: list[Decision]
    """A tree's path from its root, or a code's bits. Other methods have none."""


@dataclass(frozen=True)
class Samples:
    """What one decoder, or one class's charts, can draw."""

    classes: list[Any]
    pictures: NDArray[Any]
    """NCHW in [0, 1]."""
