"""Train several methods on one data set, and measure them alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from time import perf_counter
from typing import Any

from anasyn.api.devices import Device
from anasyn.api.evaluation import evaluate, read_threats, sample_indices
from anasyn.api.fitting import fit
from anasyn.classifiers.base import Classifier
from anasyn.configs import config_type
from anasyn.data.datasets import Dataset
from anasyn.data.distances import class_distance
from anasyn.data.labels import find_classes, positions_in
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import make_folder, remove
from anasyn.progress import notify
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.run import Examples

RADIUS_SHARE = 0.25
PHOTO_RADIUS_SHARE = 0.06
"""The default L2 radius, as a share of the median distance from an image to another class."""


@dataclass(frozen=True)
class Trial:
    """One method, trained with one seed."""

    training_seconds: float
    model: Classifier
    clean: Evaluation
    attacked: Evaluation


def compare(
    data: Dataset,
    methods: Sequence[str],
    attacks: Sequence[str | Threat],
    *,
    seeds: Sequence[int],
    limit: int,
    updates: int | None,
    device: Device,
    out: Path,
) -> dict[str, list[Trial]]:
    """Per method, a trial for each seed. All are attacked on the same `limit` images."""
    train, test = data.train, data.test
    changes: dict[str, Any] = {"updates": updates}
    configs = [replace(config_type(method)(), **changes) for method in dict.fromkeys(methods)]
    if not seeds:
        raise AnasynError("seeds must be at least 1.")
    classes, _ = find_classes(train.labels)
    # Whatever would stop an evaluation must stop us before any training.
    positions_in(classes, test.labels)
    sample_indices(len(test), limit, seed=0)
    if not attacks:
        attacks = [f"l2:{_default_radius(train):.2g}"]
    threats = read_threats(attacks, test)
    make_folder(out)

    trials: dict[str, list[Trial]] = {config.name: [] for config in configs}
    for config in configs:
        for seed in seeds:
            name = f"{config.name}-seed{seed}" if len(seeds) > 1 else config.name
            notify(f"Training and attacking {name}.")
            checkpoint = out / f"{name}.safetensors.checkpoint"
            started = perf_counter()
            model = fit(
                train.images,
                train.labels,
                config,
                groups=train.groups,
                seed=seed,
                device=device,
                checkpoint=checkpoint,
            )
            seconds = perf_counter() - started
            model.save(checkpoint.with_suffix(""))
            remove(checkpoint)
            attacked = evaluate(model, test.images, test.labels, threats, limit=limit)
            trials[config.name].append(
                Trial(seconds, model, evaluate(model, test.images, test.labels), attacked)
            )
    return trials


def _default_radius(data: Split) -> float:
    """The distance between photographs is mostly lighting, which an attacker need not imitate."""
    targets = find_classes(data.labels)[1]
    photos = best_likelihood(Examples(data.images, targets)) == "photo"
    return (PHOTO_RADIUS_SHARE if photos else RADIUS_SHARE) * class_distance(data.images, targets)


def summarise(trials: list[Trial]) -> dict[str, Any]:
    """Means over the seeds, with the standard deviation of accuracies if there are several."""

    def spread(name: str, values: list[float]) -> dict[str, float | None]:
        return {name: fmean(values), "deviation": stdev(values) if len(values) > 1 else None}

    by_threat = zip(*(trial.attacked.attacks for trial in trials), strict=True)
    return {
        "images": len(trials[0].clean.labels),
        **spread("accuracy", [trial.clean.accuracy for trial in trials]),
        "searches_per_image": fmean(trial.clean.searches_per_image or 0 for trial in trials),
        "images_per_second": fmean(trial.clean.images_per_second for trial in trials),
        "training_seconds": fmean(trial.training_seconds for trial in trials),
        "attacks": [
            {
                "norm": results[0].threat.norm,
                "epsilon": results[0].threat.epsilon,
                "images": len(results[0].distances),
                **spread("robust_accuracy", [result.robust_accuracy for result in results]),
                "proved_accuracy": None
                if results[0].certificates is None
                else fmean(result.proved_accuracy or 0 for result in results),
                "flagged": any(result.flagged for result in results),
            }
            for results in by_threat
        ],
    }
