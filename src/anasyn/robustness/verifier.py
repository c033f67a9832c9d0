"""The one place where a claim of an adversarial example becomes a result."""

from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.robustness.norms import NORMS
from anasyn.robustness.threats import Threat
from anasyn.robustness.victim import Victim
from anasyn.seeds import stream

ROUNDING = 1e-6
"""A change may exceed the radius by this much, times the radius if that is above 1: float32 cannot
hold x + 0.3 exactly."""

ATTACKS = (
    "none",
    "misclassified",
    "pgd",
    "smoothed pgd",
    "unrolled pgd",
    "minimum norm",
    "latent descent",
    "blend",
    "random search",
    "apgd",
    "fab",
    "square",
    "boundary",
    "hop skip jump",
    "pointwise",
    "own",
    "shortlist pgd",
    "encoder pgd",
    "beam pgd",
    "start pgd",
)
# A gradient averaged over noise is not the model's own: it is transferred from a smoothed copy.
GRADIENT_FREE = {
    "smoothed pgd",
    "blend",
    "random search",
    "square",
    "boundary",
    "hop skip jump",
    "pointwise",
}


class Findings(NamedTuple):
    """Per image, the closest adversarial example that has been verified."""

    distances: Tensor
    """0 if the image itself is misclassified, infinite if no example is known."""
    examples: Tensor
    answers: Tensor
    """The position of the class that the model gives the example."""
    broken_by: Tensor
    """The position in `ATTACKS` of the first attack to succeed within the radius."""


class Verifier:
    """A block of images under one threat. Attacks read it, and can only add to it by `submit`."""

    def __init__(
        self, victim: Victim, threat: Threat, images: Tensor, class_ids: Tensor, seeds: list[int]
    ) -> None:
        self.victim, self.threat, self.norm = victim, threat, NORMS[threat.norm](victim.shape)
        self.images, self.class_ids, self.seeds = images, class_ids, seeds
        self.clean_logits = victim.logits(images)
        answers = self.clean_logits.argmax(dim=1)
        wrong = answers != class_ids
        self.findings = Findings(
            distances=torch.where(wrong, 0.0, torch.inf).double(),
            examples=images.clone(),
            answers=answers,
            broken_by=wrong * ATTACKS.index("misclassified"),
        )

    def correct(self) -> Tensor:
        """The rows whose clean image is classified rightly."""
        return self.findings.distances.nonzero()[:, 0]

    def standing(self) -> Tensor:
        """The rows that no attack has broken yet."""
        return (self.findings.broken_by == 0).nonzero()[:, 0]

    def radii(self, rows: Tensor) -> Tensor:
        return self.images.new_full((len(rows),), self.threat.epsilon)

    def uniform(self, rows: Tensor, purpose: str, *shape: int) -> Tensor:
        """(rows, *shape) in [0, 1). An image's numbers depend on its own seed alone."""
        streams = (stream(self.seeds[row], purpose) for row in rows.tolist())
        return torch.stack([torch.rand(shape, generator=s) for s in streams]).to(self.images.device)

    def submit(self, attack: str, rows: Tensor, candidates: Tensor) -> None:
        """Keep the candidates that lie in [0, 1], are closer than any yet, and fool the model."""
        found = self.findings
        distances = self.norm.size(candidates.double() - self.images[rows].double())
        inside = ((candidates >= 0) & (candidates <= 1)).all(dim=1)
        worth_asking = inside & (distances < found.distances[rows])
        if not worth_asking.any():
            return
        rows, candidates, distances = (part[worth_asking] for part in (rows, candidates, distances))
        answers = self.victim.logits(candidates).argmax(dim=1)
        fooled = answers != self.class_ids[rows]
        rows, distances = rows[fooled], distances[fooled]
        found.distances[rows], found.examples[rows] = distances, candidates[fooled]
        found.answers[rows] = answers[fooled]
        broken = within(distances, self.threat.epsilon) & (found.broken_by[rows] == 0)
        found.broken_by[rows[broken]] = ATTACKS.index(attack)


def within(distances: Tensor, radius: float) -> Tensor:
    return distances <= radius + ROUNDING * max(1, radius)
