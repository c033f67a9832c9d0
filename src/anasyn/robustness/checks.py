"""Signs that a robust accuracy is too good to be true (after Carlini et al. 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anasyn.robustness.pgd import pgd
from anasyn.robustness.verifier import ATTACKS, GRADIENT_FREE, Findings, Verifier
from anasyn.robustness.victim import Victim

TOLERATED_SHARE = 0.01
"""Random search gets lucky, and close calls turn, about this often in a sound model."""
SEARCH_FACTOR = 10


@dataclass(frozen=True)
class Check:
    """`count` of `images` showed the sign that `description` states."""

    name: str
    description: str
    count: int
    images: int
    flagged: bool


def gradient_free(findings: Findings, checked: int) -> Check:
    missed = torch.tensor([name in GRADIENT_FREE for name in ATTACKS])[findings.broken_by]
    description = "fell to a gradient-free or smoothed attack after plain gradients failed"
    # Past the checked images fewer gradient-free attacks run, which would dilute the share.
    count = int(missed.sum())
    return Check("gradient_free", description, count, len(missed), count > _tolerated(checked))


def survivors_at_huge_radius(verifier: Verifier, checked: int, steps: int) -> int:
    """How many of the first `checked` images resist PGD that may reach any image at all.

    It starts at the clean image: a random start would fool the model by itself.
    """
    rows = verifier.correct()
    if len(rows := rows[rows < checked]) == 0:
        return 0
    margin, norm = verifier.victim.margin(verifier.class_ids[rows], None), verifier.norm
    images, threshold = verifier.images[rows], verifier.victim.pipeline.threshold
    points = pgd(margin, images, norm, norm.diameter, steps, threshold=threshold).points
    return int((verifier.victim.logits(points).argmax(dim=1) == verifier.class_ids[rows]).sum())


def huge_radius(survivors: int, checked: int) -> Check:
    description = "resisted PGD with no limit on the radius"
    return Check("huge_radius", description, survivors, checked, survivors > 0)


def larger_search(larger: Victim, images: Tensor, answers: Tensor) -> Check:
    count = int((larger.logits(images).argmax(dim=1) != answers).sum())
    description = f"changed their answer under a search {SEARCH_FACTOR} times larger"
    return Check("larger_search", description, count, len(images), count > _tolerated(len(images)))


def inside_certificates(distances: Tensor, certificates: Tensor) -> Check:
    count = int((distances < certificates).sum())
    description = "were fooled inside their proved radius, which would be a fault in anasyn"
    return Check("inside_certificates", description, count, len(distances), count > 0)


def _tolerated(images: int) -> float:
    return max(1, TOLERATED_SHARE * images)
