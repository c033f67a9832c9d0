"""What calibration needs to know of some images: their energies, and how odd they look."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from anasyn.classifiers.appearance import Appearance, Description
from anasyn.classifiers.calibration import Judged, fit_rejector
from anasyn.classifiers.novelty import Novelty
from anasyn.classifiers.rejector import Rejector
from anasyn.data.images import Selection, Shape, to_unit
from anasyn.data.labels import known_labels, positions_in
from anasyn.data.seen import seen_images
from anasyn.data.splits import Split, indices_of
from anasyn.errors import AnasynError
from anasyn.seeds import stream

if TYPE_CHECKING:
    from anasyn.classifiers.classifier import Classifier

MIN_IMAGES = 20
"""Fewer say too little of how ordinary images vary."""
MAX_IMAGES = 10_000
"""More hardly move a threshold, or a Gaussian of some tens of features."""
FOLDS = 5
"""An image's appearance is judged by Gaussians that were fitted to the other folds."""
VALUES_AT_ONCE = 1_000_000


def recalibrated(
    model: "Classifier", data: Split, keep: float, unknown: Tensor | None, *, progress: bool
) -> Rejector:
    """For the model's weights as they are. Images of classes that it lacks join the `unknown`."""
    if not 0.5 <= keep < 1:
        raise AnasynError(
            f"keep must be a share, from 0.5 to just under 1, such as 0.95: not {keep}."
        )
    known, classes = known_labels(model.classes, data.labels), len(model.classes)
    strangers = [data.images[indices_of(~known)], *([] if unknown is None else [unknown])]
    data = data[_unseen(model, data, indices_of(known), progress)]
    class_ids, descriptions = positions_in(model.classes, data.labels), described(data.images)
    energies = energies_of(model, data.images, progress)
    score, answers = Novelty(classes, model.shape), energies.argmin(1)
    score.appearance = Appearance.fit(descriptions, class_ids, classes)
    oddness = score.appearance(descriptions, answers)  # for those that no fold can hold out
    for kept, held in data.folds(FOLDS, seed=0):
        appearance = Appearance.fit(descriptions[kept], class_ids[kept], classes)
        oddness[held] = appearance(descriptions[held], answers[held])
    pictures = torch.cat([to_unit(some[:MAX_IMAGES]) for some in strangers])
    no_classes = torch.zeros(len(pictures), dtype=torch.long)
    return fit_rejector(
        score,
        Judged(energies, oddness, class_ids),
        keep=keep,
        strangers=judged(model, score, pictures, no_classes) if len(pictures) else None,
        max_threshold=model.pipeline.max_threshold,
    )


def score_for(images: Tensor | Selection, class_ids: Tensor, classes: int) -> Novelty:
    """With the appearance of these images, and all else still to be set."""
    # Rare classes first, so that the limit falls on the common ones.
    lots = torch.rand(len(class_ids), generator=stream("appearance"))
    rows = (lots * class_ids.bincount()[class_ids]).argsort()[:MAX_IMAGES]
    score = Novelty(classes, Shape(*images.shape[1:]))
    score.appearance = Appearance.fit(described(images[rows]), class_ids[rows], classes)
    return score


def judged(
    model: "Classifier", score: Novelty, images: Tensor, class_ids: Tensor, progress: bool = False
) -> Judged:
    energies = energies_of(model, images, progress)
    parts = (some.split(1000) for some in (described(images), energies.argmin(1)))
    return Judged(energies, torch.cat(list(map(score.appearance, *parts))), class_ids)


def energies_of(model: "Classifier", images: Tensor, progress: bool) -> Tensor:
    return torch.tensor(model.classify(images, progress=progress).energies)


def described(images: Tensor) -> Tensor:
    describe = Description(shape := Shape(*images.shape[1:]))
    parts = images.split(max(1, VALUES_AT_ONCE // shape.pixels))
    return torch.cat([describe(to_unit(some).flatten(1)) for some in parts])


def _unseen(model: "Classifier", data: Split, rows: Tensor, progress: bool) -> Tensor:
    """Of these rows. A model draws its own training images too well to be calibrated on them."""
    given = len(rows)
    if model.seen is not None:
        rows = rows[indices_of(~seen_images(data[rows], model.seen, progress=progress))]
    if len(rows) < MIN_IMAGES:
        seen = f" It was trained on {given - len(rows):,} more." if given > len(rows) else ""
        raise AnasynError(
            f"Calibration needs at least {MIN_IMAGES} new images of the model's classes, and has "
            f"{len(rows)}.{seen}"
        )
    return rows[torch.randperm(len(rows), generator=stream("calibration"))[:MAX_IMAGES]]
