"""`anasyn.evaluate`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn import processes
from anasyn.api.unseen import Scored, choose_scored
from anasyn.classifiers.calibration import auroc
from anasyn.classifiers.classifier import Classifier
from anasyn.data.datasets import labelled, origin_of
from anasyn.data.images import Images, to_unit
from anasyn.data.labels import Labels, known_labels, positions_in
from anasyn.data.splits import Split
from anasyn.data.torch_datasets import TorchDataset
from anasyn.errors import AnasynError
from anasyn.files import OutputFolder, PathLike
from anasyn.progress import notify, track
from anasyn.robustness.accuracy import node_accuracies
from anasyn.robustness.adapter import (
    PROBED_IMAGES,
    Adapter,
    Predictor,
    as_callable,
    device_of,
    evaluating,
)
from anasyn.robustness.audit import Blocks, audit_names, write_audit
from anasyn.robustness.campaign import Campaign
from anasyn.robustness.presets import PRESETS, Preset, choose_preset
from anasyn.robustness.results import Evaluation
from anasyn.robustness.strangers import (
    RejectionAttack,
    Strangers,
    attack_rejection,
    rejection_certificates,
)
from anasyn.robustness.threats import Threat
from anasyn.robustness.victim import ClassifierVictim, Victim
from anasyn.seeds import seed_for, stream
from anasyn.tensors import repeatable

BATCH_SIZE = 250


def evaluate(
    module: Predictor | torch.export.ExportedProgram,
    images: Images | TorchDataset,
    labels: Labels | None = None,
    attacks: Sequence[str | Threat] = (),
    *,
    groups: Labels | None = None,
    include_seen: bool = False,
    preset: str | Preset = "quick",
    limit: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    out: PathLike | None = None,
    progress: bool = True,
) -> Evaluation:
    """Measure accuracy, speed and accuracy under attack, on the module's own device.

    Images that an anasyn model was trained on, and their copies, are left out and counted.
    Those of classes that it lacks are scored apart, as `unknown`.

    Args:
        module: One of our models, or any module or function from NCHW images in [0, 1] to logits.
        images: As for `fit`.
        labels: The model's class names; for another module, the positions of its logits.
        attacks: Threats such as `"l2:1.5"` or `"linf:8/255"`.
        groups: One per image. An image counts as seen if any of its group was.
        include_seen: Score the seen images too.
        preset: `quick`, or `thorough`, which needs the extra `attacks`.
        limit: Evaluate a seeded random sample of this many images, and as many unknown ones.
        seed: Picks the sample, and each image's own random numbers.
        batch_size: The most images that an attack gives the module at once.
        out: A folder for the results. A stopped evaluation continues from what it holds.
        progress: Show notices and progress bars on stderr.
    """
    module = as_callable(module)
    shape = module.shape if isinstance(module, Classifier) else None
    data = labelled(images, labels, shape, groups, as_stored=shape is None)
    threats = read_threats(attacks, data)
    plan = Plan(threats, choose_preset(preset), limit, seed, batch_size, progress)
    folder = None if out is None else OutputFolder(out, *audit_names(threats))
    scored = choose_scored(
        module, data, origin_of(images), include_seen=include_seen, progress=progress
    )
    blocks = Blocks(folder.path if folder else None)
    evaluation = plan.run(module, data, scored, device_of(module, images), blocks)
    if folder:
        write_audit(evaluation, folder)
        blocks.remove()
    return evaluation


def read_threats(attacks: Sequence[str | Threat], data: Split) -> list[Threat]:
    listed = [attacks] if isinstance(attacks, str | Threat) else attacks
    threats = [item if isinstance(item, Threat) else Threat.parse(item) for item in listed]
    for threat in threats:
        threat.check_scale(data.shape)
    return threats


@dataclass(frozen=True)
class Plan:
    """What to measure, whatever the model."""

    threats: list[Threat] = field(default_factory=list)
    preset: Preset = field(default_factory=lambda: PRESETS["quick"])
    limit: int | None = None
    seed: int = 0
    batch_size: int = BATCH_SIZE
    progress: bool = True

    def __post_init__(self) -> None:
        for name, value in {"limit": self.limit, "batch_size": self.batch_size}.items():
            if value is not None and value < 1:
                raise AnasynError(f"{name} must be at least 1, not {value}.")

    def run(
        self, module: Predictor, data: Split, scored: Scored, device: torch.device, blocks: Blocks
    ) -> Evaluation:
        if len(data) == 0:
            raise AnasynError("There are no images to evaluate.")
        # A smaller limit gives the start of a larger one's sample.
        drawn = torch.randperm(len(data), generator=stream(self.seed, "sample"))
        drawn, strange = drawn[torch.isin(drawn, scored.indices)], drawn[:0]
        if isinstance(module, Classifier):
            known = torch.from_numpy(known_labels(module.classes, data.labels[drawn.numpy()]))
            drawn, strange = drawn[known], drawn[~known][: self.limit].sort().values
        drawn = drawn[: self.limit]
        indices, places = drawn.sort()
        sample = data if len(indices) == len(data) else data[indices]
        with evaluating(module), repeatable(device):
            victim = self._victim(module, data[drawn[:PROBED_IMAGES]], device)
            classes = victim.classes
            class_ids = positions_in(classes, sample.labels)
            started = time.perf_counter()
            clean = self._predict(victim, sample, device)
            seconds = time.perf_counter() - started
            results = []
            if self.threats:
                # Attacks take the sample as it was drawn: many sets are sorted, and the checks
                # look at the first images only.
                seeds = [seed_for(self.seed, index) for index in drawn.tolist()]
                flat, goals = _flat(data.images[drawn], device), class_ids[places.argsort()]
                campaign = Campaign(victim, flat, goals.to(device), seeds, self.preset)
                results = [
                    campaign.run(threat, blocks, progress=self.progress).reordered(places.numpy())
                    for threat in self.threats
                ]
            unknown = None
            if isinstance(victim, ClassifierVictim) and len(strange):
                unknown = self._strangers(victim, data[strange], strange, clean["novelty"])
        pixels = sample.images
        return Evaluation(
            indices=indices.numpy(),
            images=(pixels.float() if pixels.dtype == torch.bfloat16 else pixels).numpy(),
            labels=classes[class_ids.numpy()],
            predictions=classes[clean["answers"]],
            confidences=clean.get("confidence"),
            rejected=clean.get("rejected"),
            novelty=clean.get("novelty"),
            searches_per_image=float(clean["searches"].mean()) if "searches" in clean else None,
            images_per_second=len(sample) / seconds,
            seen_left_out=len(data) - len(scored.indices),
            seen_scored=None if scored.seen is None else int(scored.seen[indices].sum()),
            nodes=node_accuracies(
                victim.pipeline.nodes, classes, class_ids.numpy(), clean["answers"]
            ),
            attacks=results,
            unknown=unknown,
        )

    def classes_of(self, module: Predictor, data: Split, device: torch.device) -> NDArray[Any]:
        """Try it on a few images, and fail as `run` would."""
        some = data[torch.arange(min(len(data), PROBED_IMAGES))]
        with evaluating(module), repeatable(device):
            victim = self._victim(module, some, device)
            self._predict(victim, some, device)
        return victim.classes

    def _strangers(
        self, victim: ClassifierVictim, data: Split, indices: Tensor, ordinary: NDArray[Any]
    ) -> Strangers:
        model, attacks = victim.model, []
        columns = self._predict(victim, data, model.device)
        for threat in self.threats:

            def attack(images: Tensor, threat: Threat = threat) -> tuple[Tensor, Tensor]:
                return attack_rejection(model, _flat(images, model.device), threat, self.preset)

            batches = data.images.split(self.batch_size)
            results = processes.share([partial(attack, batch) for batch in batches])
            steps = track(batches, f"Attacking rejection, {threat}", show=self.progress)
            parts = zip(*(next(results) for _ in steps), strict=True)
            accepted, examples = (torch.cat(part).numpy() for part in parts)
            proved = rejection_certificates(model, data.images, threat.norm)
            attacks.append(RejectionAttack(threat, accepted, examples, proved))
        labels, novelty = model.classes[columns["answers"]], columns["novelty"]
        separation = auroc(ordinary, novelty)
        return Strangers(indices.numpy(), data.labels, labels, novelty, separation, attacks)

    def _victim(self, module: Predictor, some: Split, device: torch.device) -> Victim:
        if isinstance(module, Classifier):
            return ClassifierVictim(module, self.batch_size)
        adapter = Adapter(module, to_unit(some.images[: self.batch_size].to(device)))
        if cause := adapter.instability():
            if self.threats:
                raise AnasynError(
                    f"{cause}, so no attack could be verified. Make it deterministic."
                )
            notify(f"{cause}. Its accuracy will vary from run to run.")
        if self.threats:
            adapter.find_gradient()
        return Victim(module, adapter, adapter.classes, some.shape, self.batch_size)

    def _predict(
        self, victim: Victim, sample: Split, device: torch.device
    ) -> dict[str, NDArray[Any]]:
        """Columns with a row per image. Processes share whole batches, which changes no result."""

        def predict(batch: Tensor) -> dict[str, NDArray[Any]]:
            return victim.classify(_flat(batch, device))

        size = victim.clean_batch_size
        results = processes.share([partial(predict, batch) for batch in sample.images.split(size)])
        steps = track(range(0, len(sample), size), "Classifying", show=self.progress)
        parts = [next(results) for _ in steps]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _flat(images: Tensor, device: torch.device) -> Tensor:
    return to_unit(images.to(device)).flatten(1)
