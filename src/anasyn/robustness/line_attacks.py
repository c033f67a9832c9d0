"""Attacks that find a wrong answer far away, then bisect back towards the image."""

import torch
from torch import Tensor

from anasyn.robustness.gradient_attacks import SLACK
from anasyn.robustness.verifier import Verifier

HALVINGS = 8
"""Leave the distance known to under half a percent."""
DESCENT_STEPS = 10
DESCENT_STEP_SIZE = 0.15
"""Together they go four fifths of the way to the rival's drawing."""


def latent_descent(verifier: Verifier, rows: Tensor, rivals: Tensor) -> None:
    """The attack of Schott et al.: move towards the rival's drawing, find it again, repeat."""
    victim, points = verifier.victim, verifier.images[rows]
    for _ in range(DESCENT_STEPS):
        margins, pictures = victim.pipeline.rival_pictures(points, verifier.class_ids[rows], rivals)
        still_right = margins[:, None] > -SLACK * victim.temperature
        points = points.lerp(pictures, DESCENT_STEP_SIZE * still_right)
    _bisect(verifier, "latent descent", rows, points)


def blend(verifier: Verifier, rows: Tensor, pool: Tensor, pool_answers: Tensor) -> None:
    """Move towards the nearest image of `pool` that gets another answer. It needs no gradient."""
    distances = torch.cdist(verifier.images[rows], pool)
    same_answer = pool_answers == verifier.class_ids[rows, None]
    _bisect(verifier, "blend", rows, pool[distances.masked_fill(same_answer, torch.inf).argmin(1)])


def _bisect(verifier: Verifier, attack: str, rows: Tensor, far: Tensor) -> None:
    """Submit the closest wrong answer among the projections of `far` on ever smaller balls."""
    norm, images, best = verifier.norm, verifier.images[rows], far
    outer = norm.size(far - images)
    inner = torch.zeros_like(outer)
    for _ in range(HALVINGS):
        middle = (inner + outer) / 2
        points = norm.project(far, images, middle)
        fooled = verifier.victim.margins(points, verifier.class_ids[rows]) < -SLACK
        best = points.where(fooled[:, None], best)
        inner, outer = inner.where(fooled, middle), middle.where(fooled, outer)
    verifier.submit(attack, rows, best)
