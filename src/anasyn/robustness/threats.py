"""What an attacker may do: a norm and a radius."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from anasyn.configs import read_radius
from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.robustness.norms import NORMS

OwnAttack = Callable[[Any, Tensor, Tensor, float], Tensor]
"""(model, NCHW images, positions of the true classes, radius) -> candidate images."""

FORM = "Write NORM:RADIUS, with pixels in [0, 1]: l2:1.5, linf:0.3, linf:8/255, l1:10 or l0:12."


@dataclass(frozen=True)
class Threat:
    """Any change of size at most `epsilon` that leaves the pixels in [0, 1]."""

    norm: str
    epsilon: float
    attack: OwnAttack | None = None
    """Your own attack. It runs after the preset's, and its claims are verified like theirs."""

    @classmethod
    def parse(cls, text: str) -> Self:
        norm, _, radius = text.partition(":")
        try:
            epsilon = read_radius(radius)
        except AnasynError:
            raise AnasynError(f"Cannot read the attack {text!r}. {FORM}") from None
        return cls(norm.strip().lower(), epsilon)

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise AnasynError(f"There is no norm {self.norm!r}. {FORM}")
        if not 0 <= self.epsilon < math.inf:
            raise AnasynError(f"The radius of {self} must be 0 or more. {FORM}")
        if self.norm == "l0" and self.epsilon % 1:
            raise AnasynError(f"The radius of {self} must be a whole number of pixels. {FORM}")

    def check_scale(self, shape: Shape) -> None:
        """Refuse a radius that leaves nothing of the image: it is surely in the wrong units."""
        # Half the diameter turns any image into flat grey. Linf radii up to 1 do appear in papers.
        diameter = NORMS[self.norm](shape).diameter
        if self.epsilon >= (diameter if self.norm in ("l0", "linf") else diameter / 2):
            units = f" If it is in 0-255 units, write {self}/255." * (self.norm != "l0")
            raise AnasynError(f"{self} is large enough to erase a {shape} image.{units} {FORM}")

    @property
    def file_stem(self) -> str:
        return str(self).replace(":", "-")

    def __str__(self) -> str:
        return f"{self.norm}:{self.epsilon:g}"
