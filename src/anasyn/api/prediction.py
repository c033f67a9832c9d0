"""Image files in, and one record for each out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classification, Classifier
from anasyn.data.folders import NOT_PICTURES, files_in, pictures_in
from anasyn.data.images import in_batches
from anasyn.data.sources import counted, first_few
from anasyn.errors import AnasynError
from anasyn.progress import notify, track

INVERTED_SHARE, ORDINARY = 0.5, -1.5
"""A rejected image is probably a negative if its negative has under this share of its energy, or
under this novelty."""


def list_pictures(paths: Sequence[Path]) -> list[Path]:
    """With each folder replaced by the pictures in it."""
    if not paths:
        raise AnasynError("Name at least one image file or folder after the model.")
    files = [file for path in paths for file in (pictures_in(path) if path.is_dir() else [path])]
    if not files:
        raise AnasynError(f"{paths[0]} has no images.")
    others = (file for path in paths if path.is_dir() for file in files_in(path))
    if notes := [file for file in others if file.suffix.lower() in NOT_PICTURES]:
        notify(f"Passed over {counted(len(notes), 'file')}: {first_few(notes)}.")
    return files


def predict_files(
    model: Classifier, files: Sequence[Path], *, invert: bool
) -> list[dict[str, Any]]:
    """Only one batch of pixels is in memory at a time."""
    count, batches = in_batches(files, model.shape, model.batch_size)
    names, records = iter(files), []
    for _ in track(range(count), "Classifying", show=True):
        images = 1 - next(batches) if invert else next(batches)
        result = model.classify(images)
        columns = {
            "label": result.labels.tolist(),
            "confidence": result.confidence.tolist(),
            "rejected": result.rejected.tolist(),
            "looks_inverted": looks_inverted(model, images, result).tolist(),
            "energy": result.energies.min(axis=1).tolist(),
            "searches": result.searches.tolist(),
        }
        if model.pipeline.certified_norms:  # rounded down, so that what is shown is still proved
            columns["radius"] = [math.floor(1000 * r) / 1000 for r in model.certify(images)]
        columns["novelty"] = result.novelty.tolist()
        for row in zip(*columns.values(), strict=True):
            records.append({"file": str(next(names))} | dict(zip(columns, row, strict=True)))
    return records


def looks_inverted(model: Classifier, images: Tensor, result: Classification) -> NDArray[Any]:
    """Which rejected images would fit far better with light and dark swapped."""
    rejected, inverted = result.rejected, np.zeros_like(result.rejected)
    swapped = model.classify(1 - images[torch.from_numpy(rejected)])
    before, after = result.energies[rejected].min(axis=1), swapped.energies.min(axis=1)
    inverted[rejected] = (after < INVERTED_SHARE * before) | (swapped.novelty < ORDINARY)
    return inverted
