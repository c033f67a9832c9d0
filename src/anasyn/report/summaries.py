"""What `train` says of the data before it starts, and of the model when it has finished."""

from collections import Counter

import numpy as np
from torch import Tensor

from anasyn.api.evaluation import Plan
from anasyn.api.unseen import choose_scored
from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Config, as_flags
from anasyn.data.datasets import Dataset, origin_of
from anasyn.data.labels import are_among
from anasyn.data.sources import Reading, counted, first_few
from anasyn.data.splits import Split, indices_of
from anasyn.report.text import format_share
from anasyn.robustness.audit import Blocks

MAX_LISTED = 20
"""Classes. Of more, only the largest and the smallest are listed."""
SCORED_BATCHES, MIN_SCORED = 10, 500
"""The held-out accuracy is on a sample of this many batches, so that a slow search stays brief."""


def describe_data(source: str, reading: Reading, data: Dataset) -> list[str]:
    train, test, held_out = data
    counts = Counter(map(str, train.labels.tolist() + test.labels.tolist() * held_out))
    by_size = [f"{name} ({count:,})" for name, count in counts.most_common()]
    classes = [f"{name} ({counts[name]:,})" for name in map(str, np.unique(train.labels).tolist())]
    if len(classes) > MAX_LISTED:
        classes = [*by_size[:5], "...", *by_size[-5:]]
    split = f"{len(train):,} images to train on, and a test split of {len(test):,}."
    if len(test) == 0:
        split = f"{len(train):,} images, and no test split."
    elif held_out:
        together = "copies" if train.groups is None else "copies and groups"
        split = (
            f"{len(train):,} images to train on. With no test split, {len(test):,} images are "
            f"held out; {together} stay together."
        )
    lines = [
        f"Read {source} ({reading.layout}), as {train.shape} images.",
        f"{len(counts):,} classes: {', '.join(classes)}.",
        split,
        *dict.fromkeys(reading.notes),
    ]
    if strange := sorted(set(map(str, test.labels.tolist())) - counts.keys()):
        lines.append(f"Only the test split has the classes {first_few(strange)}.")
    return lines


def describe_model(model: Classifier, asked: Config, data: Dataset) -> list[str]:
    """The settings that were left to the data, and the test accuracy on the known classes."""
    left_open = [name for name, value in vars(asked).items() if value is None]
    left_open[:0] = ["lens"] * (getattr(asked, "lens", None) == "auto")
    chosen = as_flags({name: getattr(model.config, name) for name in left_open})
    lines = [f"Settings chosen from the data: {chosen}"] * bool(chosen)
    origin = origin_of(data.test.images)
    test = data.test[indices_of(are_among(model.classes, data.test.labels))]
    scored = choose_scored(model, test, None, include_seen=origin == "published", progress=False)
    if len(test) == 0 or (scored.seen is not None and scored.seen.all()):
        return [*lines, "There are no unseen test images of these classes, and so no accuracy."]
    plan = Plan(limit=max(MIN_SCORED, SCORED_BATCHES * model.batch_size))
    summary = plan.run(model, test, scored, model.device, Blocks(None)).summary()
    accuracy = f"Held-out accuracy: {format_share(summary['accuracy'], summary)}."
    if summary["images"] < len(scored.indices):
        accuracy += " That is a random sample."
    if copies := summary["seen_left_out"] or summary["seen_scored"]:
        verb = "leaves out" if summary["seen_left_out"] else "includes"
        accuracy += f" It {verb} {counted(copies, 'test image')} with a copy in training."
    return [*lines, accuracy]


def describe_calibration(
    before: Classifier, after: Classifier, data: Split, unknown: Tensor | None
) -> list[str]:
    """What each rejects, of an even sample of each kind of image that was given."""
    known = are_among(before.classes, data.labels)
    unseen = choose_scored(before, data, None, include_seen=False, progress=False).indices
    kinds = {
        "new images of its classes": data.images[unseen[known[unseen.numpy()]]],
        "images of classes that it lacks": data.images[indices_of(~known)],
        "unknown images": data.images[:0] if unknown is None else unknown,
    }
    lines = []
    for kind, images in kinds.items():
        if len(sample := images[:: 1 + len(images) // (4 * MIN_SCORED)]):
            old, new = (model.classify(sample).rejected.mean() for model in (before, after))
            lines.append(f"Of {len(sample):,} {kind}, it rejected {old:.1%}, and now {new:.1%}.")
    return lines
