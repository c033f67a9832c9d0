"""Image files in, and one record for each out."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classification, Classifier
from anasyn.data.folders import is_note, walk
from anasyn.data.images import stacked, to_unit
from anasyn.data.sources import counted, first_few
from anasyn.data.streams import decoded
from anasyn.errors import AnasynError
from anasyn.guard import reads
from anasyn.progress import notify, track

MAX_DECODERS = 8
"""Processes. Each may hold a whole photograph."""
INVERTED_SHARE, ORDINARY = 0.5, -1.5
"""A rejected image is probably a negative if its negative has under this share of its energy, or
under this novelty."""


def list_pictures(paths: Sequence[Path]) -> list[str]:
    """With each folder replaced by the pictures in it."""
    if not paths:
        raise AnasynError("Name at least one image file or folder after the model.")
    files: list[str] = []
    notes: list[str] = []
    for path in paths:
        if path.is_dir():
            for file in walk(path):
                (notes if is_note(file) else files).append(file)
        else:
            files.append(str(path))
    if not files:
        raise AnasynError(f"{paths[0]} has no images.")
    if notes:
        notify(f"Passed over {counted(len(notes), 'file')}: {first_few(notes)}.")
    for file in files:  # the processes that decode them know nothing of the guard
        reads(Path(file))
    return files


def predict_files(
    model: Classifier, files: Sequence[str], *, invert: bool, progress: bool
) -> Iterator[list[dict[str, Any]]]:
    """The records of one batch at a time. Only a few batches of pixels are ever in memory."""
    starts = range(0, len(files), model.batch_size)
    with closing(decoded(files, model.shape, min(torch.get_num_threads(), MAX_DECODERS))) as pixels:
        for start in track(starts, "Classifying", show=progress):
            names = files[start : start + starts.step]
            images = to_unit(stacked(names, itertools.islice(pixels, len(names)), model.shape))
            columns = {"file": names} | _columns(model, 1 - images if invert else images)
            rows = zip(*columns.values(), strict=True)
            yield [dict(zip(columns, row, strict=True)) for row in rows]


def _columns(model: Classifier, images: Tensor) -> dict[str, Sequence[Any]]:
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
        columns["radius"] = (np.floor(1000 * model.certify(images)) / 1000).tolist()
    return columns | {"novelty": result.novelty.tolist()}


def looks_inverted(model: Classifier, images: Tensor, result: Classification) -> NDArray[Any]:
    """Which rejected images would fit far better with light and dark swapped."""
    rejected, inverted = result.rejected, np.zeros_like(result.rejected)
    swapped = model.classify(1 - images[torch.from_numpy(rejected)])
    before, after = result.energies[rejected].min(axis=1), swapped.energies.min(axis=1)
    inverted[rejected] = (after < INVERTED_SHARE * before) | (swapped.novelty < ORDINARY)
    return inverted
