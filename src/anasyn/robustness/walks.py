"""How a gradient attack moves: by projected steps, or by choosing pixels outright."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.robustness.norms import L0, L2, Linf, Norm


class Walk:
    """One run of an attack on some images. It remembers a running mean of the gradients."""

    def __init__(self, norm: Norm, images: Tensor) -> None:
        self.norm, self.images = norm, images
        self.mean = torch.zeros_like(images)

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, step_size: float) -> Tensor:
        """The next points, within `radii`. `step_size` falls from 1 towards 0 during a run."""
        raise NotImplementedError


def start_walk(norm: Norm, images: Tensor, threshold: float | None) -> Walk:
    if threshold or isinstance(norm, L0):
        return PixelChoice(norm, images, threshold)
    return ProjectedGradient(norm, images)


class ProjectedGradient(Walk):
    """PGD (Madry et al. 2018) with momentum."""

    MOMENTUM = 0.4
    """Enough to damp the zigzag of steps that cross the whole ball."""

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, step_size: float) -> Tensor:
        self.mean = F.normalize(gradient, p=1, eps=1e-37).lerp(self.mean, self.MOMENTUM)
        # A pixel that is already at the end of its range must not use up the step's length.
        free = torch.where(self.mean < 0, points < 1, points > 0)
        step = step_size * self.norm.step(self.mean * free, radii)
        return self.norm.project(points - step, self.images, radii)


class PixelChoice(Walk):
    """The best change for a margin that is linear, with the mean gradient so far as its slope.

    Under L0 a pixel is worth changing only to 0 or 1, and before a threshold only to just across
    it. That leaves a knapsack, filled by gain per cost. Averaging the gradients stops the choice
    from flipping between two sets.
    """

    ACROSS = 1e-4
    """How far past the threshold a pixel is moved: well above float32's rounding."""

    def __init__(self, norm: Norm, images: Tensor, threshold: float | None) -> None:
        super().__init__(norm, images)
        self.threshold = threshold

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, step_size: float) -> Tensor:
        self.mean = self.mean.lerp(F.normalize(gradient, p=1, eps=1e-37), 0.1 + 0.4 * step_size)
        if self.threshold:
            above = self.images > self.threshold
            goals = self.threshold + torch.where(above, -self.ACROSS, self.ACROSS)
            gains = -self.mean * (goals - self.images).sign()
        else:
            goals = (self.mean < 0).float()
            gains = -self.mean * (goals - self.images)
        goals = goals.where(gains > 0, self.images)
        return goals.where(self._affordable(gains.relu(), goals - self.images, radii), self.images)

    def _affordable(self, gains: Tensor, moves: Tensor, radii: Tensor) -> Tensor:
        if isinstance(self.norm, Linf):
            return moves.abs() <= radii[:, None]
        if isinstance(self.norm, L0):
            gains = self.norm.per_pixel(gains)
            return _fill(gains, torch.ones_like(gains), radii).repeat(1, self.norm.shape.channels)
        power = 2 if isinstance(self.norm, L2) else 1
        return _fill(gains, moves.abs() ** power, radii**power)


def _fill(gains: Tensor, costs: Tensor, budgets: Tensor) -> Tensor:
    order = (gains / (costs + 1e-12)).argsort(descending=True, stable=True)
    taken = costs.gather(1, order).cumsum(dim=1) <= budgets[:, None]
    return taken.scatter(1, order, taken)
