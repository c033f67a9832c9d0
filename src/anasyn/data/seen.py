"""Which images a model was trained on, as far as its file can tell."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.data.copies import checksums, has_copy_in, link_copies
from anasyn.data.images import to_unit
from anasyn.data.splits import TEST_SHARE, Split, link_equal
from anasyn.seeds import stream


def seen_images(data: Split, seen: Tensor, *, progress: bool = False) -> NDArray[np.bool_]:
    """Which images are copies of one in `seen`, or share a group with such a copy.

    `seen` holds fingerprints (images, 32) or, in a model of format 2, checksums (images,).
    """
    if seen.ndim == 2:
        found, units = has_copy_in(data.images, seen, progress=progress), data.units()
    else:
        negatives = torch.cat([checksums(1 - to_unit(some)) for some in data.images.split(1000)])
        found = np.isin(checksums(data.images), seen) | np.isin(negatives, seen)
        units = data.units(link_copies(data.images, progress=progress)) if found.any() else found
    return np.isin(units, units[found])


def held_out_by_position(data: Split) -> Tensor:
    """The quarter that was held out of models of formats 1 and 2, by shuffling their positions."""
    units = data.units(link_equal(checksums(data.images).numpy()))
    firsts = np.sort(np.unique(units, return_index=True)[1])
    order = firsts[torch.randperm(len(firsts), generator=stream(0, "hold out")).numpy()]
    return data.hold_out_units(
        units, order, lambda queue: queue[1:][: max(1, round(TEST_SHARE * len(queue)))]
    )[1]
