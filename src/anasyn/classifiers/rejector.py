"""From energies to probabilities, and to "none of these"."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KEPT_SHARE = 0.99
"""The share of ordinary images that the threshold should not reject."""
ENOUGH_IMAGES = round(1 / (1 - KEPT_SHARE))
"""With fewer, the threshold lies beyond the worst image, and must be extrapolated."""


class Verdict(NamedTuple):
    class_ids: Tensor
    probabilities: Tensor
    rejected: Tensor


class Rejector(nn.Module):
    """Rejects a best energy above a threshold. Logits are minus the energies over a temperature.

    As in ABS, a constant is added to each class's likelihood. Ours is the likelihood at the
    threshold, so an image that nothing redraws gets a flat answer.
    """

    temperature: Tensor
    threshold: Tensor

    def __init__(self, temperature: float = 1.0, threshold: float = math.inf) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.tensor(temperature, dtype=torch.float32))
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float32))

    def forward(self, energies: Tensor) -> Verdict:
        best, class_ids = energies.min(dim=1)
        # A few roundoffs keep the answer the most probable class, where all others tie with it.
        is_answer = class_ids[:, None] == torch.arange(energies.shape[1], device=best.device)
        likelihoods = self._likelihoods(energies, best[:, None]) * (1 + 1e-6 * is_answer)
        probabilities = likelihoods / likelihoods.sum(1, keepdim=True)
        return Verdict(class_ids, probabilities, best > self.threshold)

    def logits(self, energies: Tensor) -> Tensor:
        return -energies / self.temperature

    @classmethod
    def fit(
        cls, energies: Tensor, class_ids: Tensor, *others: Tensor, max_threshold: float = math.inf
    ) -> Self:
        """From the energies (images, classes) of held-out images, and their true classes.

        The threshold also keeps the ordinary images whose energies are in `others`.
        """
        from scipy.optimize import minimize_scalar

        thresholds = (_threshold(some.double().amin(dim=1)) for some in (energies, *others))
        threshold, weights = min(max(thresholds), max_threshold), balanced_weights(class_ids)
        energies, best = energies.double(), energies.double().amin(1, keepdim=True)

        def loss(exponent: float) -> float:
            logits = (cls(2**exponent, threshold)._likelihoods(energies, best) + 1e-300).log()
            # As in Platt scaling, labels are smoothed by one image's worth. Otherwise a set with no
            # mistakes would drive the temperature to zero.
            smoothing = 1 / (len(class_ids) + 2)
            losses = F.cross_entropy(logits, class_ids, reduction="none", label_smoothing=smoothing)
            return float(losses @ weights)

        # The constant gives the loss plateaus, so a grid comes before the local search.
        rough = min(range(-12, 9), key=loss)
        best_fit = minimize_scalar(loss, bounds=(rough - 1, rough + 1), options={"xatol": 0.05})
        return cls(2 ** float(best_fit.x), threshold)

    def _likelihoods(self, energies: Tensor, best: Tensor) -> Tensor:
        """Each with the constant added, and scaled so that the largest lies from 1 to 2."""
        origin = best.minimum(self.threshold)
        return self.logits(energies - origin).exp() + self.logits(self.threshold - origin).exp()


def balanced_weights(class_ids: Tensor) -> Tensor:
    """A weight for each image, under which all classes count alike. They add up to 1."""
    return F.normalize(1 / class_ids.bincount()[class_ids].double(), p=1, dim=0)


def _threshold(best: Tensor) -> float:
    """The conformal quantile. With too few images for one, extend an exponential tail."""
    rank = math.ceil((len(best) + 1) * KEPT_SHARE)
    if rank <= len(best):
        return float(best.kthvalue(rank).values)
    missing = -math.log((len(best) + 1) * (1 - KEPT_SHARE))
    # A few energies can be equal by chance, so the tail is at least a quarter of their mean wide.
    spread = max(float(best.std(correction=0)), float(best.mean()) / 4)
    return float(best.max()) + missing * spread
