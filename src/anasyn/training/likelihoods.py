"""Choose the likelihood from the data."""

import torch

from anasyn.data.images import Shape, to_unit
from anasyn.generators.likelihoods import Photo
from anasyn.seeds import stream
from anasyn.specs import LikelihoodSpec
from anasyn.training.run import Examples

SAMPLE = 1500
"""Images. Their accuracy is then known to about a point."""
MIN_GAIN = 0.05
"""Of accuracy. Plain pixels keep the radius estimate, and can tell classes apart by brightness."""


def best_likelihood(examples: Examples) -> str:
    """`photo` if nearest neighbours are clearly more often right under it, and else `pixels`."""
    images, class_ids = examples
    chosen = torch.randperm(len(images), generator=stream("likelihood"))[:SAMPLE]
    flat, class_ids = to_unit(images[chosen]).flatten(1), class_ids[chosen]

    def accuracy(errors: torch.Tensor) -> float:
        nearest = errors.fill_diagonal_(torch.inf).argmin(1)
        return float((class_ids[nearest] == class_ids).float().mean())

    photo = Photo(LikelihoodSpec(likelihood="photo"), Shape(*images.shape[1:]))
    planes = photo.targets(flat).unflatten(1, (photo.planes, -1))
    patterns = torch.nn.functional.normalize(planes.mean(1))
    gain = accuracy(-(planes @ patterns.T).square().sum(1)) - accuracy(torch.cdist(flat, flat))
    return "photo" if gain > MIN_GAIN + len(chosen) ** -0.5 else "pixels"
