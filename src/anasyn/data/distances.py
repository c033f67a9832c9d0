"""The scale of a data set, from which default radii are taken."""

import torch
from torch import Tensor

from anasyn.data.images import Selection, to_unit
from anasyn.seeds import stream

SAMPLE = 2000
"""Images enough for a default, which is then rounded to two digits."""


def class_distance(images: Tensor | Selection, class_ids: Tensor) -> float:
    """The median L2 distance from an image to the nearest of another class, in a fixed sample."""
    chosen = torch.randperm(len(class_ids), generator=stream("class distance"))[:SAMPLE]
    flat, class_ids = to_unit(images[chosen]).flatten(1), class_ids[chosen]
    distances = torch.cdist(flat, flat).masked_fill(class_ids[:, None] == class_ids, torch.inf)
    return float(distances.amin(dim=1).nan_to_num(posinf=0).median())
