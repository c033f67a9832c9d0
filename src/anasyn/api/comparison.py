"""Train several methods on one data set, and measure them alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from time import perf_counter
from typing import Any

import torch

from anasyn import processes
from anasyn.api.devices import Device, choose_device
from anasyn.api.evaluation import Plan, read_threats
from anasyn.api.fitting import Fitting
from anasyn.api.loading import load
from anasyn.api.unseen import choose_scored
from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Config, config_type
from anasyn.data.datasets import Dataset, origin_of
from anasyn.data.distances import class_distance
from anasyn.data.labels import find_classes, positions_in
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import OutputFolder, read_tensors, remove, write_tensors
from anasyn.progress import notify
from anasyn.robustness.audit import Blocks
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat
from anasyn.tensors import digest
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


class Comparison:
    """Several methods and seeds on one data set. All are attacked on the same `limit` images.

    Whatever would stop it does so here, before any training. If it is stopped later, it continues
    from the checkpoints in its folder.
    """

    def __init__(
        self,
        data: Dataset,
        methods: Sequence[str],
        attacks: Sequence[str | Threat],
        *,
        seeds: Sequence[int],
        limit: int,
        updates: int | None,
        device: Device,
    ) -> None:
        changes: dict[str, Any] = {"updates": updates}
        configs = [replace(config_type(method)(), **changes) for method in dict.fromkeys(methods)]
        if not seeds:
            raise AnasynError("seeds must be at least 1.")
        if len(data.test) == 0:
            raise AnasynError("There are no images to evaluate.")
        positions_in(find_classes(data.train.labels)[0], data.test.labels)
        threats = read_threats(attacks or [f"l2:{_default_radius(data.train):.2g}"], data.test)
        self.data, self.device, self.plan = data, choose_device(device), Plan(threats, limit=limit)
        self.runs = {
            f"{config.name}{f'-seed{seed}' * (len(seeds) > 1)}.safetensors": (config, seed)
            for config in configs
            for seed in seeds
        }
        """By the name of each model's file."""

    def run(self, folder: OutputFolder, blocks: Blocks) -> dict[str, list[Trial]]:
        """Per method, a trial for each seed. Remove the `blocks` once the results are written."""
        test, scored = self.data.test, None
        trials: dict[str, list[Trial]] = {}
        for name, (config, seed) in self.runs.items():
            model, seconds = self._trained(config, seed, folder, name, blocks)
            scored = scored or choose_scored(
                model, test, origin_of(test.images), include_seen=False, progress=True
            )
            clean, attacked = (
                plan.run(model, test, scored, self.device, blocks) for plan in (Plan(), self.plan)
            )
            trials.setdefault(config.name, []).append(Trial(seconds, model, clean, attacked))
        return trials

    def _trained(
        self, config: Config, seed: int, folder: OutputFolder, name: str, blocks: Blocks
    ) -> tuple[Classifier, float]:
        """The model, and the seconds that its training took over all stops."""
        path = folder.path / name
        checkpoint, receipt = Path(f"{path}.checkpoint"), Path(f"{path}.done.checkpoint")
        blocks.files.append(receipt)

        def identity() -> str:
            weights = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
            return digest([weights], (self.data.train.digest(), config, seed))

        def finished() -> tuple[Classifier, float] | None:
            header = read_tensors(receipt, "receipt")[0] if receipt.exists() else None
            if header and path.is_file() and header["identity"] == identity():
                return load(path), header["seconds"]
            return None

        if earlier := processes.from_main(finished):
            notify(f"{path.stem} is trained already.")
            return earlier[0].to(self.device), earlier[1]
        notify(f"Training and attacking {path.stem}.")
        started = perf_counter()
        fitting = Fitting(self.data.train, config, seed, self.device, checkpoint)
        assert fitting.run.checkpoint
        started -= fitting.run.checkpoint.earlier_seconds
        model = fitting.finish()
        seconds = perf_counter() - started
        folder.write(name, model.saved().to_bytes())
        if processes.is_main_process():
            write_tensors(receipt, "receipt", {"identity": identity(), "seconds": seconds}, {})
        remove(checkpoint)
        return model, seconds


def _default_radius(data: Split) -> float:
    """The distance between photographs is mostly lighting, which an attacker need not imitate."""
    class_ids = find_classes(data.labels)[1]
    photos = best_likelihood(Examples(data.images, class_ids)) == "photo"
    return (PHOTO_RADIUS_SHARE if photos else RADIUS_SHARE) * class_distance(data.images, class_ids)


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
