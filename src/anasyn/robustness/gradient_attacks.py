"""Attacks that follow a margin's gradient: within the threat's radius, or to the smallest one."""

from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.robustness.pgd import Margin, cosine_schedule, pgd
from anasyn.robustness.verifier import Verifier
from anasyn.robustness.walks import start_walk

SLACK = 1e-3
"""An example must be wrong by this margin, so that rounding in another batch cannot undo it."""
GROWTH = 0.25
"""The most by which the minimum-norm attack changes its radius in one step."""
SMOOTHING_DRAWS = 4
"""The fewest that see past the steps of a thresholding network."""


class Attempt(NamedTuple):
    """A run of PGD, with a row for every image of the block."""

    rivals: Tensor
    margins: Tensor
    """Infinite for an image that was not attacked."""
    points: Tensor


def fixed_radius(
    verifier: Verifier, name: str, rows: Tensor, margin: Margin, starts: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Run PGD on some rows, and submit what it finds. Returns an `Attempt`'s margins and points."""
    margins, points = torch.full_like(starts[:, 0], torch.inf), starts.clone()
    if len(rows):
        images, radius = verifier.images[rows], verifier.threat.epsilon
        threshold = verifier.victim.pipeline.threshold
        margins[rows], points[rows], _ = pgd(
            margin, images, verifier.norm, radius, steps, starts=starts[rows], threshold=threshold
        )
        verifier.submit(name, claimed := rows[margins[rows] < SLACK], points[claimed])
    return margins, points


def best_of(attempts: list[Attempt]) -> Attempt:
    """For each image, the attempt that left it the lowest margin."""
    stacks = [torch.stack(parts) for parts in zip(*attempts, strict=True)]
    best, rows = stacks[1].argmin(dim=0), torch.arange(stacks[1].shape[1])
    return Attempt(*(stack[best, rows] for stack in stacks))


def smoothed(verifier: Verifier, rows: Tensor, exact: Margin) -> Margin:
    """With gradients averaged over noisy copies, which sees past flat regions."""
    noise = verifier.uniform(rows, "smoothing", SMOOTHING_DRAWS, verifier.images.shape[1]) - 0.5

    def margin(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal noise
        noise = noise.roll(1, dims=2)  # new noise for each step, at no cost
        margins, total = exact(points)
        for draw in noise.unbind(dim=1):
            total += exact((points + draw).clamp(0, 1))[1]
        return margins, total

    return margin


def minimum_norm(
    verifier: Verifier, rows: Tensor, rivals: Tensor, starts: Tensor, steps: int
) -> None:
    """Walk while the radius shrinks around a wrong answer and grows around a right one.

    The idea is that of DDN (Rony et al. 2019) and FMN (Pintor et al. 2021).
    """
    if len(rows) == 0:
        return
    norm, images = verifier.norm, verifier.images[rows]
    margin = verifier.victim.margin(verifier.class_ids[rows], rivals[rows])
    walk, points = start_walk(norm, images, verifier.victim.pipeline.threshold), starts[rows]
    radii = norm.size(points - images).clamp(min=norm.diameter / 1000)
    best, closest = points, torch.full_like(radii, torch.inf)
    for step_size in cosine_schedule(steps):
        margins, gradient = margin(points)
        fooled, sizes = margins < -SLACK, norm.size(points - images)
        closer = fooled & (sizes < closest)
        best, closest = points.where(closer[:, None], best), sizes.where(closer, closest)
        change = GROWTH * step_size**1.5  # the radius settles before the point does
        radii = torch.where(fooled, radii.minimum(sizes) * (1 - change), radii * (1 + change))
        radii = radii.minimum(closest).clamp(max=norm.diameter)
        points = walk.advance(points, gradient, radii, step_size / 2)
    verifier.submit("minimum norm", rows, best)


def random_starts(verifier: Verifier, restart: int) -> Tensor:
    images, rows = verifier.images, torch.arange(len(verifier.images))
    noise = 2 * verifier.uniform(rows, f"restart {restart}", images.shape[1]) - 1
    return verifier.norm.project(images + noise, images, verifier.radii(rows))
