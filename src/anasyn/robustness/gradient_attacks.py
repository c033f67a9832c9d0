"""Attacks that follow the margin's gradient: within a fixed radius, or to the smallest one."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from anasyn.robustness.verifier import Verifier
from anasyn.robustness.walks import start_walk

Gradients = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points to their margins, and the directions in which those rise."""

SLACK = 1e-3
"""An example must be wrong by this margin, so that rounding in another batch cannot undo it."""
GROWTH = 0.25
"""The most by which the minimum-norm attack changes its radius in one step."""
SMOOTHING_DRAWS = 4


def paces(steps: int) -> Iterator[float]:
    """Step decay: half a cosine, from 1 to 0.02."""
    return (0.51 + 0.49 * math.cos(math.pi * step / max(1, steps - 1)) for step in range(steps))


def plain(verifier: Verifier, rows: Tensor, rivals: Tensor | None) -> Gradients:
    return lambda points: verifier.victim.gradients(points, verifier.targets[rows], rivals)


def unrolled(verifier: Verifier, rows: Tensor, rivals: Tensor | None) -> Gradients:
    """Through the steps of a model's own search, which may not have converged."""
    targets = verifier.targets[rows]
    return lambda points: verifier.victim.gradients(points, targets, rivals, unrolled=True)


def smoothed(verifier: Verifier, rows: Tensor, rivals: Tensor | None) -> Gradients:
    """Averaged over noisy copies, which sees past the flat regions of a thresholding network."""
    exact = plain(verifier, rows, rivals)
    noise = verifier.uniform(rows, "smoothing", SMOOTHING_DRAWS, verifier.images.shape[1]) - 0.5

    def gradients(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal noise
        noise = noise.roll(1, dims=2)
        margins, total = exact(points)
        for draw in noise.unbind(dim=1):
            total += exact((points + draw).clamp(0, 1))[1]
        return margins, total

    return gradients


def lower_margin(
    verifier: Verifier,
    rows: Tensor,
    gradients: Gradients,
    starts: Tensor,
    radii: Tensor,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """The lowest margins seen on a walk within `radii`, and the points that have them."""
    walk = start_walk(verifier.norm, verifier.images[rows], thresholded=verifier.victim.thresholded)
    points, best, lowest = starts, starts, torch.full_like(radii, torch.inf)
    for pace in paces(steps):
        margins, gradient = gradients(points)
        best, lowest = points.where((margins < lowest)[:, None], best), lowest.fmin(margins)
        points = walk.advance(points, gradient, radii, pace)
    return lowest, best


def lower_radius(
    verifier: Verifier, rows: Tensor, gradients: Gradients, starts: Tensor, steps: int
) -> None:
    """Walk while the radius shrinks around a wrong answer and grows around a right one.

    The idea is that of DDN (Rony et al. 2019) and FMN (Pintor et al. 2021).
    """
    norm, images = verifier.norm, verifier.images[rows]
    walk = start_walk(norm, images, thresholded=verifier.victim.thresholded)
    radii = norm.size(starts - images).clamp(min=norm.diameter / 1000)
    points, best, closest = starts, starts, torch.full_like(radii, torch.inf)
    for pace in paces(steps):
        margins, gradient = gradients(points)
        fooled, sizes = margins < -SLACK, norm.size(points - images)
        closer = fooled & (sizes < closest)
        best, closest = points.where(closer[:, None], best), sizes.where(closer, closest)
        change = GROWTH * pace**1.5
        radii = torch.where(fooled, radii.minimum(sizes) * (1 - change), radii * (1 + change))
        radii = radii.minimum(closest).clamp(max=norm.diameter)
        points = walk.advance(points, gradient, radii, pace / 2)
    verifier.submit("minimum norm", rows, best)


def random_starts(verifier: Verifier, rows: Tensor, restart: int) -> Tensor:
    images = verifier.images[rows]
    noise = 2 * verifier.uniform(rows, f"restart {restart}", images.shape[1]) - 1
    return verifier.norm.project(images + noise, images, verifier.radii(rows))
