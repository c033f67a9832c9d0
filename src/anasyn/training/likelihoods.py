"""Choose the likelihood from the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from anasyn.data.images import Shape, to_unit
from anasyn.generators.likelihoods import Photo, Smoothed
from anasyn.seeds import stream
from anasyn.specs import LikelihoodSpec
from anasyn.training.defaults import rounded
from anasyn.training.run import Examples

SAMPLE = 1500
"""Images. Their accuracy is then known to about a point."""
MIN_GAIN = 0.05
"""Of accuracy. Plain pixels keep the radius estimate, and can tell classes apart by brightness."""
SMOOTHING = 1 / 28
"""As a share of the side: about the width of a pen's stroke."""


def best_likelihood(examples: Examples) -> str:
    """`photo` if nearest neighbours are clearly more often right under it, and else `pixels`."""
    flat, shape, accuracy = _sample(examples)
    photo = Photo(LikelihoodSpec(likelihood="photo"), shape)
    planes = photo.targets(flat).unflatten(1, (photo.planes, -1))
    patterns = torch.nn.functional.normalize(planes.mean(1))
    gain = accuracy(-(planes @ patterns.T).square().sum(1)) - accuracy(torch.cdist(flat, flat))
    return "photo" if gain > MIN_GAIN + len(flat) ** -0.5 else "pixels"


def best_smoothing(examples: Examples) -> float:
    """In pixels. It is 0 if nearest neighbours are less often right under it, as for a texture."""
    flat, shape, accuracy = _sample(examples)
    smoothing = rounded(SMOOTHING * min(shape[1:]))
    smooth = Smoothed(LikelihoodSpec(likelihood="pixels", smoothing=smoothing), shape).targets(flat)
    return smoothing * (accuracy(torch.cdist(smooth, smooth)) >= accuracy(torch.cdist(flat, flat)))


def _sample(examples: Examples) -> tuple[Tensor, Shape, Callable[[Tensor], float]]:
    """Some flat images, their shape, and the nearest neighbours' accuracy under pairwise errors."""
    images, class_ids = examples
    chosen = torch.randperm(len(images), generator=stream("likelihood"))[:SAMPLE]
    class_ids = class_ids[chosen]

    def accuracy(errors: Tensor) -> float:
        nearest = errors.fill_diagonal_(torch.inf).argmin(1)
        return float((class_ids[nearest] == class_ids).float().mean())

    return to_unit(images[chosen]).flatten(1), Shape(*images.shape[1:]), accuracy
