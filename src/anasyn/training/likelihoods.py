"""Choose the likelihood from the data."""

import torch

from anasyn.data.images import Shape, to_unit
from anasyn.generators.likelihoods import Likelihood, Photo
from anasyn.seeds import stream
from anasyn.training.run import Examples

SAMPLE = 1500
LEAST_GAIN = 0.05
"""Of accuracy. Plain pixels keep the radius estimate, and can tell classes apart by brightness."""


def best_likelihood(examples: Examples) -> str:
    """`photo` if nearest neighbours are clearly more often right under it, and else `pixels`."""
    shape = Shape(*examples.images.shape[1:])
    plain, photo = (neighbour_accuracy(examples, kind(shape)) for kind in (Likelihood, Photo))
    chance = min(SAMPLE, len(examples.images)) ** -0.5
    return "photo" if photo > plain + LEAST_GAIN + chance else "pixels"


def neighbour_accuracy(examples: Examples, likelihood: Likelihood) -> float:
    """How often a training image's best match, among the others in a sample, has its class."""
    images, classes = examples
    chosen = torch.randperm(len(images), generator=stream("likelihood"))[:SAMPLE]
    targets, classes = likelihood.targets(to_unit(images[chosen]).flatten(1)), classes[chosen]
    if isinstance(likelihood, Photo):
        planes = targets.unflatten(1, (likelihood.planes, -1))
        patterns = torch.nn.functional.normalize(planes.mean(1))
        errors = -(planes @ patterns.T).square().sum(1)
    else:
        errors = torch.cdist(targets, targets)
    errors.fill_diagonal_(torch.inf)
    return float((classes[errors.argmin(1)] == classes).float().mean())
