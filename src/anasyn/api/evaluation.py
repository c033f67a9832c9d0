"""`anasyn.evaluate`."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anasyn import team
from anasyn.classifiers.base import Classifier
from anasyn.classifiers.tree import TreeClassifier
from anasyn.data.datasets import TorchDataset, labelled
from anasyn.data.images import Images, to_unit
from anasyn.data.labels import Labels, positions_in
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import PathLike
from anasyn.progress import track
from anasyn.robustness.accuracy import node_accuracies
from anasyn.robustness.audit import Folder
from anasyn.robustness.campaign import Campaign
from anasyn.robustness.presets import Preset, choose_preset
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat
from anasyn.robustness.victim import Victim
from anasyn.seeds import seed_for, stream


def evaluate(
    module: nn.Module,
    images: Images | TorchDataset,
    labels: Labels | None = None,
    attacks: Sequence[str | Threat] = (),
    *,
    preset: str | Preset = "quick",
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = 250,
    out: PathLike | None = None,
    progress: bool = True,
) -> Evaluation:
    """Measure accuracy, speed and accuracy under attack, on the module's own device.

    Args:
        module: An anasyn classifier, or any torch module from NCHW images in [0, 1] to logits.
        images: As for `fit`.
        labels: The model's class names; for another module, the positions of its logits.
        attacks: Threats such as `"l2:1.5"` or `"linf:8/255"`.
        preset: `quick`, or `thorough`, which needs the extra `attacks`.
        limit: Evaluate a seeded random sample of this many images.
        seed: Picks the sample, and each image's own random numbers.
        batch_size: The most images that an attack gives the module at once.
        out: A folder for the results. A stopped evaluation continues from what it holds.
        progress: Show progress bars on stderr.
    """
    data = labelled(images, labels, module.shape if isinstance(module, Classifier) else None)
    threats = read_threats(attacks, data)
    chosen = choose_preset(preset)
    if batch_size < 1:
        raise AnasynError(f"batch_size must be at least 1, not {batch_size}.")
    indices, places = sample_indices(len(data), limit, seed).sort()
    sample = data if len(indices) == len(data) else data[indices]
    folder = Folder(None if out is None else Path(out))
    device = next(itertools.chain(module.parameters(), module.buffers()), sample.images).device

    with _evaluating(module):
        victim = Victim(module, data.shape, batch_size)
        classes = _classes(victim, sample, device)
        targets = positions_in(classes, sample.labels)
        started = time.perf_counter()
        clean = _predict(victim, sample, device, progress)
        seconds = time.perf_counter() - started
        results = []
        if threats:
            # Attacks take the sample as it was drawn: many sets are sorted, and the checks look at
            # the first images only.
            drawn = places.argsort()
            seeds = [seed_for(seed, index) for index in indices[drawn].tolist()]
            flat = _flat(sample.images[drawn], device)
            campaign = Campaign(victim, classes, flat, targets[drawn].to(device), seeds, chosen)
            results = [
                campaign.run(threat, folder, progress=progress).reordered(places.numpy())
                for threat in threats
            ]
    nodes = module.nodes if isinstance(module, TreeClassifier) else []
    evaluation = Evaluation(
        indices=indices.numpy(),
        images=sample.images.numpy(),
        labels=classes[targets.numpy()],
        predictions=classes[clean["answers"]],
        confidences=clean.get("confidences"),
        rejected=clean.get("rejected"),
        searches_per_image=float(clean["searches"].mean()) if "searches" in clean else None,
        images_per_second=len(sample) / seconds,
        nodes=node_accuracies(nodes, classes, targets.numpy(), clean["answers"]),
        attacks=results,
    )
    folder.finish(evaluation)
    return evaluation


def read_threats(attacks: Sequence[str | Threat], data: Split) -> list[Threat]:
    listed = [attacks] if isinstance(attacks, str | Threat) else attacks
    threats = [item if isinstance(item, Threat) else Threat.parse(item) for item in listed]
    for threat in threats:
        threat.check_scale(data.shape)
    return threats


def sample_indices(count: int, limit: int | None, seed: int) -> Tensor:
    """A smaller limit gives the start of a larger one's sample."""
    if count == 0:
        raise AnasynError("There are no images to evaluate.")
    if limit is not None and limit < 1:
        raise AnasynError(f"limit must be at least 1, not {limit}.")
    return torch.randperm(count, generator=stream(seed, "sample"))[:limit]


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _flat(images: Tensor, device: torch.device) -> Tensor:
    return to_unit(images.to(device)).flatten(1)


def _classes(victim: Victim, sample: Split, device: torch.device) -> NDArray[Any]:
    if isinstance(victim.module, Classifier):
        return victim.module.classes
    logits = victim.logits(_flat(sample.images[:1], device))
    if logits.ndim != 2 or logits.shape[1] < 2 or logits.isnan().any():
        raise AnasynError(
            "The module must return one logit per class, for at least two classes and with no "
            f"NaN, but it returned shape {tuple(logits.shape)}."
        )
    return np.arange(logits.shape[1])


def _predict(
    victim: Victim, sample: Split, device: torch.device, progress: bool
) -> dict[str, NDArray[Any]]:
    """Columns with a row for each image. A team shares whole batches, which changes no result."""
    model = victim.module

    def predict(batch: Tensor) -> dict[str, NDArray[Any]]:
        if not isinstance(model, Classifier):
            return {"answers": victim.logits(_flat(batch, device)).argmax(dim=1).cpu().numpy()}
        result = model.classify(batch)
        return {
            "answers": result.energies.argmin(axis=1),
            "confidences": result.confidence,
            "rejected": result.rejected,
            "searches": result.searches,
        }

    batches = sample.images.split((model if isinstance(model, Classifier) else victim).batch_size)
    results = team.share([partial(predict, batch) for batch in batches])
    parts = [next(results) for _ in track(batches, "Classifying", show=progress)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
