"""For choosing the settings that were left to the data."""

from dataclasses import replace
from typing import Any, TypeVar

from anasyn.configs import Config
from anasyn.robustness.threats import Threat
from anasyn.specs import TrainingSpec

Settings = TypeVar("Settings", bound=Config)
Number = TypeVar("Number", int, float)

FEW_IMAGES = 200
"""A class with fewer gets stronger augmentation, and a richer warp."""


def fill(config: Settings, **chosen: Any) -> Settings:
    """`config`, with `chosen` values in place of those that are None."""
    return replace(config, **{k: v for k, v in chosen.items() if getattr(config, k) is None})


def training_threat(settings: Config | TrainingSpec) -> Threat | None:
    """What the adversarial examples of training may do, if there are any."""
    values = vars(settings)
    if values["attack"]:
        return Threat.parse(values["attack"])
    # A threshold is a defence in Linf, and none in L2.
    norm, radius = "linf" if values.get("binary") else "l2", values["attack_radius"]
    return Threat(norm, radius) if radius else None


def augmentation(images: int, classes: int) -> float:
    """The fewer images a class has, the more of its variety must be made up."""
    return 0.5 if images >= FEW_IMAGES * classes else 1.0


def rounded(value: float) -> float:
    """To two digits, so that a model's file shows a number that a person would type."""
    return float(f"{value:.2g}")


def within(low: Number, value: Number, high: Number) -> Number:
    return max(low, min(value, high))
