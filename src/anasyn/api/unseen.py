"""Which of the images given for a test are scored: not those that the model was trained on."""

from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.data.seen import seen_images
from anasyn.data.splits import Origin, Split, indices_of
from anasyn.errors import AnasynError
from anasyn.progress import notify


class Scored(NamedTuple):
    indices: Tensor
    seen: Tensor | None = None
    """For each image given, whether it was trained on. None if the model cannot tell."""


def choose_scored(
    model: object, data: Split, origin: Origin | None, *, include_seen: bool, progress: bool
) -> Scored:
    """Seen images are scored only on request, in a published split, or if no others are given."""
    everything = torch.arange(len(data))
    if not isinstance(model, Classifier) or len(data) == 0:
        return Scored(everything)
    if model.seen is None:
        if origin == "held out" and model.held_out_by_position and not include_seen:
            raise AnasynError(
                "This model keeps no fingerprints, and dates from when load_data held out another "
                "quarter. Score it with the command `anasyn evaluate`, which finds that quarter."
            )
        return Scored(everything)
    seen = seen_images(data, model.seen, progress=progress)
    whole = include_seen or origin == "published"
    if seen.all() and origin and not whole:
        raise AnasynError(
            f"The model was trained on all {len(data):,} images, or on copies. Name other images."
        )
    whole = whole or bool(seen.all())
    if seen.any() and progress:
        action = "They are scored too" if whole else "They are left out"
        notify(
            f"The model was trained on {seen.sum():,} of these {len(data):,} images, on copies of "
            f"them or on their groups. {action}."
        )
    return Scored(everything if whole else indices_of(~seen), torch.from_numpy(seen))
