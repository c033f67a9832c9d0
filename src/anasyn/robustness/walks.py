"""How a gradient attack moves: by projected steps, or by choosing pixels outright."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.generators.likelihoods import THRESHOLD
from anasyn.robustness.norms import L0, L2, Linf, Norm


class Walk:
    """One run of an attack on some images. It remembers a running mean of the gradients."""

    def __init__(self, norm: Norm, images: Tensor) -> None:
        self.norm, self.images = norm, images
        self.mean = torch.zeros_like(images)

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, pace: float) -> Tensor:
        """The next points, within `radii`. `pace` falls from 1 towards 0 during a run."""
        raise NotImplementedError


def start_walk(norm: Norm, images: Tensor, *, thresholded: bool) -> Walk:
    if thresholded or isinstance(norm, L0):
        return PixelChoice(norm, images, thresholded=thresholded)
    return ProjectedGradient(norm, images)


class ProjectedGradient(Walk):
    """PGD (Madry et al. 2018) with momentum."""

    MOMENTUM = 0.4

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, pace: float) -> Tensor:
        self.mean = F.normalize(gradient, p=1, eps=1e-37).lerp(self.mean, self.MOMENTUM)
        # A pixel that is already at the end of its range must not use up the step's length.
        free = torch.where(self.mean < 0, points < 1, points > 0)
        step = pace * self.norm.step(self.mean * free, radii)
        return self.norm.project(points - step, self.images, radii)


class PixelChoice(Walk):
    """The best change for a margin that is linear, with the mean gradient so far as its slope.

    Under L0 a pixel is worth changing only to 0 or 1, and before a threshold only to just across
    it. That leaves a knapsack, filled by gain per cost. Averaging the gradients stops the choice
    from flipping between two sets.
    """

    ACROSS = 1e-4

    def __init__(self, norm: Norm, images: Tensor, *, thresholded: bool) -> None:
        super().__init__(norm, images)
        self.thresholded = thresholded

    def advance(self, points: Tensor, gradient: Tensor, radii: Tensor, pace: float) -> Tensor:
        self.mean = self.mean.lerp(F.normalize(gradient, p=1, eps=1e-37), 0.1 + 0.4 * pace)
        if self.thresholded:
            goals = THRESHOLD + torch.where(self.images > THRESHOLD, -self.ACROSS, self.ACROSS)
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
