"""Train several methods and their rivals on one data set, and measure them alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import torch

from anasyn.api.contenders import Contender, Contenders
from anasyn.api.devices import Device, choose_device
from anasyn.api.evaluation import Plan, read_threats
from anasyn.api.unseen import Scored, choose_scored
from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Config, config_type
from anasyn.data.datasets import Dataset, origin_of
from anasyn.data.distances import class_distance
from anasyn.data.labels import find_classes, positions_in
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.files import OutputFolder
from anasyn.robustness.adapter import Predictor, as_callable, device_of
from anasyn.robustness.audit import Blocks
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat
from anasyn.training.likelihoods import best_likelihood
from anasyn.training.run import Examples

RADIUS_SHARE = 0.25
PHOTO_RADIUS_SHARE = 0.06
"""The default L2 radius, as a share of the median distance from an image to another class."""
RIVALS = CNN, ADVERSARIAL_CNN, NEIGHBOUR = "cnn", "adversarial-cnn", "nearest-neighbour"


@dataclass(frozen=True)
class Trial:
    """One row's model, trained with one seed. A rival's labels are the classes' positions."""

    model: Predictor
    training_seconds: float | None
    clean: Evaluation
    attacked: Evaluation


class Comparing:
    """Several methods and seeds on one data set. All are attacked on the same `limit` images.

    Whatever would stop it does so here, before any training. If it is stopped later, it continues
    from the checkpoints in its folder.
    """

    def __init__(
        self,
        data: Dataset,
        methods: Sequence[str | Config],
        modules: Mapping[str, Predictor],
        attacks: Sequence[str | Threat],
        *,
        rivals: bool,
        seeds: Sequence[int],
        limit: int,
        updates: int | None,
        device: Device,
        progress: bool,
    ) -> None:
        configs = [m if isinstance(m, Config) else config_type(m)() for m in dict.fromkeys(methods)]
        changes: dict[str, Any] = {} if updates is None else {"updates": updates}
        names = [config.name for config in configs] + [*RIVALS] * rivals + [*modules]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise AnasynError(
                f"Two rows would be called {twice}. Put one in modules, by another name."
            )
        if not (seeds and configs):
            raise AnasynError(
                "A comparison needs at least one method, and seeds must be at least 1."
            )
        if len(data.test) == 0:
            raise AnasynError("There are no images to evaluate.")
        self.classes = find_classes(data.train.labels)[0]
        positions = positions_in(self.classes, data.test.labels)
        self.numbered = replace(data.test, labels=positions.numpy())
        threats = read_threats(attacks or [f"l2:{_default_radius(data.train):.2g}"], data.test)
        self.data, self.device, self.rivals, self.seeds = data, choose_device(device), rivals, seeds
        self.plan = Plan(threats, limit=limit, progress=progress)
        self.runs = {
            f"{config.name}{f'-seed{seed}' * (len(seeds) > 1)}.safetensors": (config, seed)
            for config in (replace(config, **changes) for config in configs)
            for seed in seeds
        }
        """By the name of each model's file."""
        self.modules = {name: as_callable(module) for name, module in modules.items()}
        for name, module in self.modules.items():
            self._check_module(name, module)

    def run(self, folder: OutputFolder | None, blocks: Blocks) -> dict[str, list[Trial]]:
        """For each row, a trial for each seed. Remove the `blocks` once the results are written."""
        contenders = Contenders(self.data.train, self.device, folder, blocks, self.plan.progress)
        trials: dict[str, list[Trial]] = {}
        scored, clean = None, Plan(progress=self.plan.progress)
        for name, (model, seconds) in self._rows(contenders):
            scored = scored or self._unseen_by([model, *self.modules.values()])
            contenders.say(f"Attacking {name}.")
            test, device = self._test_for(model), device_of(model, self.data.test.images)
            results = (plan.run(model, test, scored, device, blocks) for plan in (clean, self.plan))
            trials.setdefault(name, []).append(Trial(model, seconds, *results))
        return trials

    def _rows(self, contenders: Contenders) -> Iterator[tuple[str, Contender]]:
        """Each CNN trains for as long as the slowest of our methods did."""
        longest = 0.0
        for file, (config, seed) in self.runs.items():
            yield config.name, (ours := contenders.ours(config, seed, file))
            longest = max(longest, ours.training_seconds or 0)
        if self.rivals:
            for name, threat in {CNN: None, ADVERSARIAL_CNN: self.plan.threats[0]}.items():
                for seed in self.seeds:
                    yield name, contenders.cnn(name, longest, threat, seed)
            yield NEIGHBOUR, contenders.nearest_neighbour()
        for name, module in self.modules.items():
            yield name, Contender(module, None)

    def _test_for(self, model: Predictor) -> Split:
        return self.data.test if isinstance(model, Classifier) else self.numbered

    def _unseen_by(self, models: Sequence[Predictor]) -> Scored:
        """The first stands for all that train here."""
        test, origin = self.data.test, origin_of(self.data.test.images)
        first, *others = (
            choose_scored(model, test, origin, include_seen=False, progress=self.plan.progress)
            for model in models
        )
        indices = first.indices
        for other in others:
            indices = indices[torch.isin(indices, other.indices)]
        return first._replace(indices=indices)

    def _check_module(self, name: str, module: Predictor) -> None:
        """Try it on a few images."""
        test = self._test_for(module)
        try:
            classes = self.plan.classes_of(module, test, device_of(module, test.images))
            if len(classes) != len(self.classes):
                raise AnasynError(
                    f"it has {len(classes):,} logits, and the data {len(self.classes):,} classes. "
                    "It needs one for each, in sorted order."
                )
            positions_in(classes, test.labels)
            self._unseen_by([module])
        except AnasynError as error:
            raise AnasynError(f"{name}: {error}") from error


def _default_radius(data: Split) -> float:
    """The distance between photographs is mostly lighting, which an attacker need not imitate."""
    class_ids = find_classes(data.labels)[1]
    photos = best_likelihood(Examples(data.images, class_ids)) == "photo"
    return (PHOTO_RADIUS_SHARE if photos else RADIUS_SHARE) * class_distance(data.images, class_ids)


def summarise(name: str, trials: Sequence[Trial]) -> dict[str, Any]:
    """Means over the seeds. An `interval` spans all the seeds' 95% intervals."""

    def mean(values: Sequence[float | None]) -> float | None:
        return None if None in values else fmean(value or 0 for value in values)

    def share(name: str, results: Sequence[Any]) -> dict[str, Any]:
        values = [getattr(result, name) for result in results]
        lows, highs = zip(*(result.interval for result in results), strict=True)
        deviation = stdev(values) if len(values) > 1 else None
        return {name: fmean(values), "deviation": deviation, "interval": (min(lows), max(highs))}

    model, cleans = trials[0].model, [trial.clean for trial in trials]
    by_threat = zip(*(trial.attacked.attacks for trial in trials), strict=True)
    return {
        "method": name,
        "generative": isinstance(model, Classifier),
        "proves": isinstance(model, Classifier) and bool(model.pipeline.certified_norms),
        "images": len(cleans[0].labels),
        **share("accuracy", cleans),
        "searches_per_image": mean([clean.searches_per_image for clean in cleans]),
        "images_per_second": mean([clean.images_per_second for clean in cleans]),
        "training_seconds": mean([trial.training_seconds for trial in trials]),
        "attacks": [
            {
                "norm": results[0].threat.norm,
                "epsilon": results[0].threat.epsilon,
                "images": len(results[0].distances),
                **share("robust_accuracy", results),
                "proved_accuracy": mean([result.proved_accuracy for result in results]),
                "flagged": any(result.flagged for result in results),
            }
            for results in by_threat
        ],
    }
