"""From energies to probabilities, and to "none of these"."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Calibration:
    """Numbers set on held-out images after training."""

    temperature: float = 1.0
    """Logits are minus the energies over this."""
    threshold: float = math.inf
    """An image is rejected if its best energy is above this."""
    scales: tuple[float, ...] | None = None
    """Binary ABS's factor on each class's energy."""

    def floored_logits(self, energies: Tensor) -> Tensor:
        """ABS's confidence: the logarithm of each class's likelihood plus a constant.

        The constant is the likelihood at the threshold, so an image that nothing redraws gets a
        flat answer.
        """
        floor = energies.new_tensor(-self.threshold / self.temperature)
        return torch.logaddexp(-energies / self.temperature, floor)
