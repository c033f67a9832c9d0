"""The scale of a data set, from which default radii are taken."""

import torch
from torch import Tensor

from anasyn.data.images import Selection, to_unit
from anasyn.seeds import stream

SAMPLE = 2000


def class_distance(images: Tensor | Selection, targets: Tensor) -> float:
    """The median L2 distance from an image to the nearest of another class, in a fixed sample."""
    chosen = torch.randperm(len(targets), generator=stream("class distance"))[:SAMPLE]
    flat, targets = to_unit(images[chosen]).flatten(1), targets[chosen]
    distances = torch.cdist(flat, flat).masked_fill(targets[:, None] == targets, torch.inf)
    return float(distances.amin(dim=1).nan_to_num(posinf=0).median())
