"""Radii within which a rejected image stays rejected."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from anasyn.generators.chart_likelihoods import Ball, ChartLikelihood
from anasyn.lenses.base import sum_error
from anasyn.proofs.prover import Prover

HALVINGS = 24
"""Of the interval that holds the radius, which starts as wide as the range of images."""


def rejection_radii(
    prover: Prover,
    likelihood: ChartLikelihood,
    surely_rejects: Callable[[Tensor, Tensor], Tensor],
    images: Tensor,
) -> Tensor:
    """In L2, for flat images. A radius is kept only once its own bounds have been checked."""
    lens, charts, images = prover.lens, prover.charts, images.double()
    if likelihood.through_zero and (prover.farthest_centre or prover.largest_offset):
        return images.new_zeros(len(images))  # no training leaves such charts, but a file may
    points, errors = lens.with_errors(images)
    parts = points.split(charts.points_at_once)
    scores = torch.cat([charts.scores(some, charts.along(some)) for some in parts], dim=1).T
    energies, lengths = likelihood.energies(scores, images, points, lens), points.norm(dim=1)
    summing = sum_error(prover.pixels) * prover.longest_point**2 * (not likelihood.through_zero)

    def holds(radii: Tensor) -> Tensor:
        # What float32 could get wrong, for any image in the ball.
        reach = errors + lens.error_growth * radii
        doubts = prover.float32_doubt(lengths + radii, reach) + summing
        shortest = (lengths - radii - reach).clamp(min=0)
        ball = Ball(*(some[:, None] for some in (radii, lengths, shortest, doubts)))
        bounds = likelihood.energy_bounds(energies, charts.offsets, ball)
        return surely_rejects(*(some.unflatten(1, (-1, charts.each)).amin(2) for some in bounds))

    radii = torch.zeros_like(lengths)
    for halving in range(1, HALVINGS + 1):
        wider = radii + math.sqrt(prover.pixels) / 2**halving
        radii = wider.where(holds(wider), radii)
    return radii
