"""Descent on an energy, for a batch of independent problems. Both kinds keep their best point."""

import torch
from torch import Tensor

from anasyn.generators.generator import Energy, Score
from anasyn.tensors import dot, full_precision

TRUST_RADIUS = 2.0
"""The longest quasi-Newton step, in standard deviations of the prior."""
BACKTRACK = 0.5
"""After a step that fails, the next may be this share as long."""
DAMPING = 0.2
"""Powell's value: an update keeps at least this share of the curvature that was expected."""

# The settings of Schott et al.
ADAM_RATE = 0.05
ADAM_BETAS = (0.9, 0.999)
LATENT_LIMIT = 5.0


def quasi_newton(
    energy: Energy, latents: Tensor, score: Score, inverse_curvature: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """BFGS from `latents`, whose `score` is known. Returns energies and latents.

    Given the Gauss-Newton matrix as its first curvature it needs no line search, so a step is one
    forward and one backward pass, and a linear decoder is solved in one. A step that raises the
    energy is undone, but still teaches the curvature.
    """
    energies = score.energies
    if steps == 0:
        return energies, latents
    gradient = score.gradient()
    max_length = torch.full_like(energies, TRUST_RADIUS)[..., None]
    for remaining in reversed(range(steps)):
        step = -_apply(inverse_curvature, gradient)
        length = step.norm(dim=-1, keepdim=True)
        step = step * (max_length / length).clamp(max=1)
        trial = energy(latents + step)
        better = (trial.energies < energies)[..., None]
        energies = energies.fmin(trial.energies)
        latents = torch.where(better, latents + step, latents)
        if remaining:
            trial_gradient = trial.gradient()
            inverse_curvature = _update(inverse_curvature, step, trial_gradient - gradient)
            gradient = torch.where(better, trial_gradient, gradient)
            shorter = BACKTRACK * length.minimum(max_length) + 1e-6
            max_length = torch.where(better, TRUST_RADIUS, shorter)
    return energies, latents


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return dot(matrices, vectors[..., None, :])


def _update(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The BFGS update of the inverse, damped where the energy curves too little or downwards.

    The damping is Powell's, applied to the step. It is continuous, so rounding cannot flip it.
    """
    expected = _apply(inverse, change)
    size = dot(change, expected)[..., None] + 1e-6
    curve = dot(change, step)[..., None]
    kept = (1 - DAMPING) * size
    step = expected.lerp(step, kept / (size - curve).maximum(kept))
    curve = curve.maximum(DAMPING * size)
    half = (step * (1 + size / curve) / 2 - expected) / curve
    with full_precision(inverse):
        return inverse + torch.stack([half, step], dim=-1) @ torch.stack([step, half], dim=-2)


def adam(energy: Energy, latents: Tensor, score: Score, steps: int) -> tuple[Tensor, Tensor]:
    """The descent of Schott et al.: Adam at a fixed rate, with the latents kept in a box."""
    energies, best = score.energies, latents
    mean, square = torch.zeros_like(latents), torch.zeros_like(latents)
    first, second = ADAM_BETAS
    for count in range(1, steps + 1):
        gradient = score.gradient()
        mean, square = mean.lerp(gradient, 1 - first), square.lerp(gradient.square(), 1 - second)
        direction = mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + 1e-8)
        latents = (latents - ADAM_RATE * direction).clamp(-LATENT_LIMIT, LATENT_LIMIT)
        score = energy(latents)
        best = torch.where((score.energies < energies)[..., None], latents, best)
        energies = energies.fmin(score.energies)
    return energies, best
