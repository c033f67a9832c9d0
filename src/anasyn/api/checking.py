"""Find copies, and labels that are probably wrong."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from anasyn.api.devices import Device, choose_device
from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Atlas
from anasyn.data.copies import link_copies
from anasyn.data.images import to_unit
from anasyn.data.splits import Split
from anasyn.pipelines.atlas import AtlasPipeline
from anasyn.progress import track
from anasyn.tensors import repeatable
from anasyn.training.atlas import choose_lens, train_atlas
from anasyn.training.calibration import calibrate
from anasyn.training.run import Run

FOLDS, EFFORT = 4, 0.5
"""Each fold trains for this share of a default run, which is enough to doubt a label."""
LEAST_CONFIDENCE = 0.5
"""In the suggested class. Under it, the model is only unsure, and the label may well be right."""
BATCH = 2000
"""Images whose energies are held at once."""


@dataclass(frozen=True)
class Entry:
    """One image of the data."""

    file: str | None
    split: str
    """`train` or `test`."""
    index: int
    """Its place in that split, from 0."""
    label: Any


@dataclass(frozen=True)
class Suspect(Entry):
    suggested: Any
    """The answer of a model that was trained without this image and its copies."""
    confidence: float
    margin: float
    """By how much more energy the label's class redraws it. Suspects are ranked by this."""


@dataclass(frozen=True)
class Copies:
    """Images that are all the same picture."""

    images: list[Entry]
    across_classes: bool
    across_splits: bool


class Judgement(NamedTuple):
    """What makes the image in that row of the data a suspect, and the model that says so."""

    row: int
    answer: int
    confidence: float
    margin: float
    model: Classifier


@dataclass(frozen=True)
class Check:
    """What `anasyn.check` found."""

    classes: dict[Any, int]
    """The number of images in each."""
    copies: list[Copies]
    """Those across classes first, and then those across splits."""
    suspects: list[Suspect]
    """The worst first."""
    unchecked: int
    """Images that no fold could hold out, such as a class's only one."""
    data: Split = field(repr=False)
    """The training split, and then any test split."""
    judgements: list[Judgement] = field(repr=False)
    """One for each suspect."""
    first_test_row: int = field(repr=False)

    def summary(self) -> dict[str, Any]:
        """The document that `anasyn check --json` prints."""
        return {
            "images": len(self.data),
            "classes": self.classes,
            "copies": [asdict(copies) for copies in self.copies],
            "suspects": [asdict(suspect) for suspect in self.suspects],
            "unchecked": self.unchecked,
        }

    def image(self, entry: Entry) -> NDArray[Any]:
        """(channels, height, width) in [0, 1]."""
        row = entry.index + self.first_test_row * (entry.split == "test")
        return to_unit(self.data.images[row]).numpy()

    def drawings(self, rank: int) -> NDArray[Any]:
        """That suspect as its label's class draws it, and as the suggested class does."""
        row, answer, *_, model = self.judgements[rank]
        assert isinstance(model.pipeline, AtlasPipeline)
        class_ids = [[int(np.searchsorted(model.classes, self.data.labels[row])), answer]]
        image = to_unit(self.data.images[row]).reshape(1, -1).to(model.device)
        with repeatable(model.device):
            pictures = model.pipeline.drawings(image, torch.tensor(class_ids, device=model.device))
        return pictures.view(2, *model.shape).cpu().numpy()


def check_data(
    data: Split, first_test_row: int, seed: int, device: Device, progress: bool
) -> Check:
    target = choose_device(device)
    with torch.inference_mode(False), torch.enable_grad(), repeatable(target):
        run = Run.of(data, Atlas(), seed=seed, device=target, progress=progress)
        judgements, checked = _cross_validated(run)

    def entry(row: int) -> Entry:
        file, is_test = None if data.files is None else data.files[row], row >= first_test_row
        split, index = ("test", row - first_test_row) if is_test else ("train", row)
        return Entry(file, split, index, data.labels[row].item())

    def suspect(of: Judgement) -> Suspect:
        doubts: dict[str, Any] = {"confidence": of.confidence, "margin": of.margin}
        return Suspect(**vars(entry(of.row)) | doubts, suggested=run.classes[of.answer].item())

    suspects = [suspect(judgement) for judgement in judgements]
    copies = [_copies([entry(row) for row in rows]) for rows in _sets_of_copies(data, progress)]
    copies.sort(key=lambda some: (not some.across_classes, not some.across_splits))
    counts = Counter(data.labels.tolist())
    classes = {name: counts[name] for name in run.classes.tolist()}
    return Check(classes, copies, suspects, len(data) - checked, data, judgements, first_test_row)


def _cross_validated(run: Run) -> tuple[list[Judgement], int]:
    """The suspects, worst first, and the number of images that were judged."""
    splits = run.data.folds(FOLDS, run.seed)
    if not splits:
        return [], 0
    config, judgements = choose_lens(Atlas(), run), []
    if config.lens == "subspace":
        config = replace(config, radius=0.0)  # only its answers matter
    for kept, held in track(splits, "Cross-validating", show=run.progress):
        fold = replace(run.on(kept, held), effort=EFFORT)
        calibrate(model := Classifier(train_atlas(config, fold), run.device), fold)
        batches = held.split(BATCH), fold.validation.class_ids.split(BATCH)
        for rows, class_ids in zip(*batches, strict=True):
            energies = torch.tensor(model.classify(run.data.images[rows]).energies)
            best, answers = energies.min(1)
            margins = energies.gather(1, class_ids[:, None])[:, 0] - best
            confidences = model.rejector.logits(energies.to(run.device)).softmax(1).amax(1).cpu()
            doubted = (margins > 0) & (confidences >= LEAST_CONFIDENCE)
            for n in doubted.nonzero()[:, 0].tolist():
                scores = float(confidences[n]), float(margins[n])
                judgements.append(Judgement(int(rows[n]), int(answers[n]), *scores, model))
    judgements.sort(key=lambda judgement: -judgement.margin)
    return judgements, sum(len(held) for _, held in splits)


def _sets_of_copies(data: Split, progress: bool) -> list[list[int]]:
    units = replace(data, groups=None).units(link_copies(data.images, progress=progress))
    by_unit = np.split(units.argsort(kind="stable"), np.bincount(units).cumsum())
    return [rows.tolist() for rows in by_unit if len(rows) > 1]


def _copies(entries: list[Entry]) -> Copies:
    labels, splits = {entry.label for entry in entries}, {entry.split for entry in entries}
    return Copies(entries, len(labels) > 1, len(splits) > 1)
