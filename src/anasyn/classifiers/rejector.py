"""From energies to probabilities, and to "none of these"."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anasyn.classifiers.novelty import Novelty


class Verdict(NamedTuple):
    class_ids: Tensor
    probabilities: Tensor
    rejected: Tensor
    novelty: Tensor


class Rejector(nn.Module):
    """Rejects an image whose novelty is above zero. Logits are minus energies over a temperature.

    A best energy above `threshold` is always rejected. With no `score`, that is the whole rule.
    """

    temperature: Tensor
    threshold: Tensor

    def __init__(
        self, temperature: float = 1.0, threshold: float = math.inf, score: Novelty | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.tensor(temperature, dtype=torch.float32))
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float32))
        self.score = score

    def forward(self, energies: Tensor, images: Tensor) -> Verdict:
        class_ids = energies.argmin(dim=1)
        novelty = self.novelty(energies, images, class_ids)
        sharpness = self.score.named_weights.sharpness if self.score else 1.0
        shares = probabilities(self.logits(energies), sharpness * novelty, class_ids)
        return Verdict(class_ids, shares, novelty > 0, novelty)

    def logits(self, energies: Tensor) -> Tensor:
        return -energies / self.temperature

    def novelty(self, energies: Tensor, images: Tensor, class_ids: Tensor) -> Tensor:
        """For flat images and their energies, if `class_ids` are their answers."""
        excess = (energies.gather(1, class_ids[:, None])[:, 0] - self.threshold) / self.temperature
        if self.score is None:
            return excess
        novelty: Tensor = self.score(energies, images, class_ids)
        return novelty.where(excess <= 0, novelty.maximum(excess))

    def surely_rejects(self, low: Tensor, high: Tensor) -> Tensor:
        """Whether any energies between these (images, classes) are rejected, on any image.

        An odd appearance only ever adds to the score, so it is left out.
        """
        rejects = (low > high.amin(1, keepdim=True)) | (low > self.threshold)  # or is no answer
        if self.score:
            classes = low.shape[1]
            # The factors, and the margin, cover the float32 in which the score is computed.
            total = high.sum(1, keepdim=True) + 1.2e-7 * classes * high.abs().sum(1, keepdim=True)
            every = torch.arange(classes, device=low.device)
            misfits = self.score.misfits(low, (total - high) / (classes - 1), every)
            w = self.score.named_weights
            margin = 1e-4 * (1 + self.score.offsets.abs() + abs(w.threshold)) * (1 + 1 / w.spread)
            rejects |= misfits > w.threshold + margin
        return rejects.all(dim=1)


def probabilities(logits: Tensor, doubts: Tensor, class_ids: Tensor) -> Tensor:
    """As in ABS, a constant is added to each class's likelihood, so that a stranger's are flat.

    It is `exp(doubts)` times that of the answer, `class_ids`.
    """
    own, doubts = class_ids[:, None], doubts[:, None]
    scale = doubts.relu()  # both terms are divided by its exponential, so that neither overflows
    likelihoods = (logits - logits.gather(1, own) - scale).exp() + doubts.clamp(max=0).exp()
    # A few roundoffs keep the answer the most probable class, where all others tie with it.
    is_answer = own == torch.arange(logits.shape[1], dtype=torch.int64, device=logits.device)
    likelihoods = likelihoods * (1 + 1e-6 * is_answer)
    return likelihoods / likelihoods.sum(1, keepdim=True)
