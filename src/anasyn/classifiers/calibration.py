"""Fit a rejector to images that the model has not been trained on."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from anasyn.classifiers.novelty import Novelty, Weights, own_and_others
from anasyn.classifiers.rejector import Rejector, probabilities

KEPT_SHARE = 0.99
"""The share of ordinary images that training's threshold should not reject."""
ODD_FROM, ODD_SLOPE = 1.5, 2.0
"""In spreads of the appearance. New classes mostly look ordinary, so that up to there it would
only add noise to their scores."""
LEAST_SPREAD = 0.05
"""Of a logarithm. A few images can be alike by chance."""
ENOUGH_FOR_A_SLOPE = 30
"""Held-out images. With fewer, the folds' briefly trained models must help."""
MAX_STRETCH = 4.0
"""Of a fold's scores. One odd image among a few held-out ones must not switch rejection off."""
SHARPNESSES = (2.0, 4.0, 8.0, 16.0)
"""Below these, ordinary images would lose their confidence. Above, it would fall in one step."""
NO_THRESHOLD = 1e30
"""JSON has no infinity."""


class Judged(NamedTuple):
    """Images, as a model that was not trained on them sees them."""

    energies: Tensor
    oddness: Tensor
    """Of their appearance, for the class that the model answers."""
    class_ids: Tensor
    """The true classes. Strangers' are not used."""

    @property
    def answers(self) -> Tensor:
        return self.energies.argmin(1)


def fit_rejector(
    score: Novelty,
    held: Judged,
    *,
    keep: float = KEPT_SHARE,
    folds: Sequence[Judged] = (),
    also_kept: Judged | None = None,
    strangers: Judged | None = None,
    max_threshold: float = math.inf,
) -> Rejector:
    """Set all of `score` but its appearance, so that `keep` of the ordinary images are kept.

    `folds` were judged by other models, in cross-validation. They tell how scores vary from class
    to class and in their tail, and `held` tells where they lie and how widely. If all of those
    are too few, `also_kept` holds the threshold up. `strangers` choose between the score's forms.
    """
    fitting = ScoreFitting(score, [held, *folds])
    forms = [(fitting.busyness(), ODD_FROM, ODD_SLOPE)]
    if strangers is not None:
        forms += itertools.product((0, 0.5, 1), (0, ODD_FROM, 2.5), (ODD_SLOPE, 2 * ODD_SLOPE))

    def separation(form: tuple[float, float, float]) -> float:
        """With a handicap, so that chance does not replace the first."""
        assert strangers is not None
        ordinary, strange = fitting.set_form(*form), fitting.scores(strangers)
        caught = float((strange > _quantile(ordinary, keep)).double().mean())
        handicap = (form != forms[0]) * 0.5 / math.sqrt(len(strange))
        return auroc(ordinary, strange) + caught - handicap

    scores = fitting.set_form(*(forms[0] if strangers is None else max(forms, key=separation)))
    thresholds = [_quantile(scores, keep), _balanced_quantile(scores, fitting.class_ids, keep)]
    if also_kept is not None and len(scores) < 1 / (1 - keep):
        thresholds.append(_quantile(fitting.scores(also_kept), keep))
    threshold = max(thresholds)
    temperature, sharpness = _confidence(held, scores[: len(held.energies)] - threshold)
    chosen = Weights(*score.weights.tolist())._replace(threshold=threshold, sharpness=sharpness)
    score.weights.copy_(torch.tensor(chosen))
    return Rejector(temperature, min(max_threshold, NO_THRESHOLD), score)


class ScoreFitting:
    """Sets a score's weights, with its threshold at zero. The first part is the model's own."""

    def __init__(self, score: Novelty, parts: Sequence[Judged]) -> None:
        self.score, self.sizes = score, [len(part.energies) for part in parts]
        energies, self.oddness, self.class_ids = map(torch.cat, zip(*parts, strict=True))
        self.answers: Tensor = energies.argmin(1)
        own, others = own_and_others(energies, self.answers)
        # The typical energy is added to all, or small differences among the best would count most.
        lowest = min(0.0, float(own.min()))
        self.least = max(float(own.median()) - lowest, 1e-3)
        self.origin = lowest - self.least
        self.own, self.others = (own - self.origin).log(), (others - self.origin).log()

    def busyness(self) -> float:
        """The slope, within classes, of the best energy's logarithm on the others'."""
        count = self.sizes[0] if self.sizes[0] >= ENOUGH_FOR_A_SLOPE else sum(self.sizes)
        aligned = map(self._aligned, (self.own, self.others))
        own, others = ((some - self._class_means(some)[self.answers])[:count] for some in aligned)
        others = others - others.mean()
        return float((own @ others / (others @ others + 1e-9)).clamp(0, 1))

    def set_form(self, busyness: float, odd_from: float, odd_slope: float) -> Tensor:
        """Returns each image's score, as it would be had that image not set its class's offsets."""
        ratios, offsets, spread = self._centred(self._aligned(self.own - busyness * self.others))
        oddness, odd_offsets, odd_spread = self._centred(self.oddness)
        # A median of few images may lie too low, and with it every fold.
        doubt = spread / math.sqrt(self.sizes[0]) if len(self.sizes) > 1 else 0
        self.score.offsets.copy_(offsets + doubt)
        self.score.odd_from.copy_(odd_offsets + odd_from * odd_spread)
        weights = Weights(self.origin, self.least, busyness, spread, odd_slope / odd_spread)
        self.score.weights.copy_(torch.tensor(weights))
        return self.score.total(ratios / spread, oddness - odd_from * odd_spread)

    def scores(self, some: Judged) -> Tensor:
        return self.score.of(some.energies, some.oddness, some.answers)

    def _centred(self, values: Tensor) -> tuple[Tensor, Tensor, float]:
        """The values less their classes' offsets, those offsets, and the spread that is left."""
        offsets, left_out = self._offsets(values)
        middle, high = (values - left_out).quantile(values.new_tensor([0.5, 0.9])).tolist()
        spread = max(high - middle, LEAST_SPREAD + 1 / len(values))
        return values - left_out - middle, offsets + middle, spread

    def _aligned(self, values: Tensor) -> Tensor:
        """With each fold moved to the median of the first part, and stretched to its width.

        The longer a model trains, the more its easy and its hard images differ.
        """
        parts: Sequence[Tensor] = values.split(self.sizes)
        first, *folds = (part - part.quantile(0.5) for part in parts)
        width = first.relu().mean() * (1 + len(first) ** -0.5)  # few images may make it too narrow
        stretches = ((width / (fold.relu().mean() + 1e-9)).clamp(1, MAX_STRETCH) for fold in folds)
        return torch.cat([first, *map(torch.mul, folds, stretches)]) + parts[0].quantile(0.5)

    def _counts(self) -> Tensor:
        return self.answers.bincount(minlength=len(self.score.offsets))

    def _class_means(self, values: Tensor) -> Tensor:
        sums = torch.zeros(len(self.score.offsets)).index_add(0, self.answers, values)
        return sums / self._counts().clamp(min=1)

    def _offsets(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For each class, and for each image without that image, by empirical Bayes.

        A class's mean is drawn towards that of all, by as much as chance could explain it. What
        stays uncertain is added, so that a class with few images gets the benefit of the doubt.
        """
        counts, means, centre = self._counts(), self._class_means(values), values.mean()
        squares = (values - means[self.answers]).square().sum()
        within = (squares + LEAST_SPREAD**2) / (len(values) - counts.count_nonzero() + 1)
        excess = ((means - centre).square() - within / counts)[counts > 0].mean()
        prior_images = within / excess.maximum(within / 10)  # all classes count as 10 at most

        def offsets(sums: Tensor, counts: Tensor) -> Tensor:
            total = counts + prior_images
            return centre + sums / total + (within / total).sqrt()

        sums = counts * (means - centre)
        others = sums[self.answers] - (values - centre), counts[self.answers] - 1
        return offsets(sums, counts), offsets(*others)


def balanced_weights(class_ids: Tensor) -> Tensor:
    """A weight for each image, under which all classes count alike. They add up to 1."""
    return F.normalize(1 / class_ids.bincount()[class_ids].double(), p=1, dim=0)


def auroc(ordinary: ArrayLike, strange: ArrayLike) -> float:
    """The chance that a stranger scores above an ordinary image. A tie counts half."""
    ranked, strange = np.sort(np.asarray(ordinary)), np.asarray(strange)
    below = np.searchsorted(ranked, strange, "left") + np.searchsorted(ranked, strange, "right")
    return float(np.mean(below) / (2 * len(ranked)))


def _quantile(scores: Tensor, keep: float) -> float:
    """The conformal quantile. With too few images for one, extend an exponential tail."""
    rank = math.ceil((len(scores) + 1) * keep)
    if rank <= len(scores):
        return float(scores.kthvalue(rank).values) + 1e-4  # scoring again may round otherwise
    # Scores are in spreads, over one of which the share beyond falls fivefold.
    return float(scores.max()) - math.log((len(scores) + 1) * (1 - keep), 5)


def _balanced_quantile(scores: Tensor, class_ids: Tensor, keep: float) -> float:
    """Under which the classes' own shares kept have the mean `keep`."""
    ranked, order = scores.sort()
    short = balanced_weights(class_ids)[order].cumsum(0) < keep - 1e-9
    return float(ranked[short.sum()])


def _confidence(held: Judged, novelty: Tensor) -> tuple[float, float]:
    """The temperature and the sharpness under which the true classes are the most likely."""
    from scipy.optimize import minimize_scalar

    energies, answers, class_ids = held.energies.double(), held.answers, held.class_ids
    weights = balanced_weights(class_ids)

    def loss(exponent: float, sharpness: float = SHARPNESSES[-1]) -> float:
        shares = probabilities(-energies / 2**exponent, sharpness * novelty.double(), answers)
        # As in Platt scaling, labels are smoothed by one image's worth. Otherwise a set with no
        # mistakes would drive the temperature to zero.
        logits, smoothing = (shares + 1e-300).log(), 1 / (len(class_ids) + 2)
        losses = F.cross_entropy(logits, class_ids, reduction="none", label_smoothing=smoothing)
        return float(losses @ weights)

    # The constant gives the loss plateaus, so a grid comes before the local search.
    rough = min(range(-12, 9), key=loss)
    best = float(minimize_scalar(loss, bounds=(rough - 1, rough + 1), options={"xatol": 0.05}).x)
    return 2**best, min(SHARPNESSES, key=lambda sharpness: loss(best, sharpness))
