"""Attack one model on one sample, block by block, and put the results together."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anasyn.classifiers.base import Classifier
from anasyn.progress import track
from anasyn.robustness import checks
from anasyn.robustness.audit import Block, Blocks
from anasyn.robustness.presets import Preset, attack
from anasyn.robustness.results import Robustness
from anasyn.robustness.threats import Threat
from anasyn.robustness.verifier import ATTACKS, Findings, Verifier
from anasyn.robustness.victim import Victim
from anasyn.seeds import stream
from anasyn.tensors import digest

BLOCK = 250
"""Images attacked together. A stopped evaluation loses at most one block's work."""
POOL = 1000


class Campaign:
    """`images` are flat and on the model's device. `seeds` holds one seed per image."""

    def __init__(
        self,
        victim: Victim,
        classes: NDArray[Any],
        images: Tensor,
        targets: Tensor,
        seeds: list[int],
        preset: Preset,
    ) -> None:
        self.victim, self.classes, self.preset = victim, classes, preset
        self.images, self.targets, self.seeds = images, targets, seeds
        self.checked = min(preset.checked, len(images))

    def run(self, threat: Threat, saved: Blocks, *, progress: bool) -> Robustness:
        starts = range(0, len(self.images), BLOCK)
        tasks = {self._key(threat, start): partial(self._block, threat, start) for start in starts}
        # Nothing identifies a user's function from one run to the next.
        known = isinstance(self.victim.module, nn.Module) and not threat.attack
        results = (saved if known else Blocks(None)).resume(tasks)
        blocks = [next(results) for _ in track(starts, f"Attacking {threat}", show=progress)]
        findings = Findings(*(torch.cat([b[name] for b in blocks]) for name in Findings._fields))
        survivors = sum(int(block["survivors"]) for block in blocks)
        signs = [
            checks.gradient_free(findings, self.checked),
            checks.huge_radius(survivors, self.checked),
            *self._search_checks,
        ]
        model, estimates, certificates = self.victim.module, None, None
        images, correct = (
            self.images.unflatten(1, self.victim.shape),
            findings.distances.numpy() > 0,
        )
        if threat.norm == "l2" and self.victim.redrawer and self.victim.redrawer.estimates_radius:
            estimates = correct * self.victim.redrawer.estimate_radius(images)
        if isinstance(model, Classifier) and threat.norm in model.CERTIFIED_NORMS:
            certificates = correct * model.certify(images, threat.norm)
            signs.append(checks.inside_certificates(findings.distances, torch.tensor(certificates)))
        return Robustness(
            threat=threat,
            distances=findings.distances.numpy(),
            examples=findings.examples.unflatten(1, self.victim.shape).numpy(),
            answers=self.classes[findings.answers.numpy()],
            broken_by=np.array(ATTACKS)[findings.broken_by.numpy()],
            checks=signs,
            estimates=estimates,
            certificates=certificates,
        )

    def _block(self, threat: Threat, start: int) -> Block:
        rows, checked = slice(start, start + BLOCK), self.checked - start
        verifier = Verifier(
            self.victim, threat, self.images[rows], self.targets[rows], self.seeds[rows]
        )
        attack(verifier, self.preset, checked, self._pool)
        survivors = checks.survivors_at_huge_radius(verifier, checked, self.preset.steps)
        found = {name: tensor.cpu() for name, tensor in verifier.findings._asdict().items()}
        return found | {"survivors": torch.tensor(survivors)}

    @cached_property
    def _pool(self) -> tuple[Tensor, Tensor]:
        """Images for the blend attack. Flat and noisy ones serve a sample that has one class."""
        noise = torch.rand(8, self.images.shape[1], generator=stream("pool")).to(self.images)
        pool = torch.cat([self.images[:POOL], noise, 0 * noise[:1], 0 * noise[:1] + 1])
        return pool, self.victim.logits(pool).argmax(dim=1)

    @cached_property
    def _digest(self) -> str:
        module = self.victim.module
        settings = (module.config, module.calibration) if isinstance(module, Classifier) else None
        weights = module.state_dict() if isinstance(module, nn.Module) else {}
        tensors = (self.images, self.targets, self._pool[1], *weights.values())
        return digest(tensors, (module, settings, self.preset, self.seeds))

    def _key(self, threat: Threat, start: int) -> str:
        return digest((), (self._digest, threat, start))[:24]

    @cached_property
    def _search_checks(self) -> list[checks.Check]:
        model = self.victim.module
        larger = isinstance(model, Classifier) and model.with_larger_search(checks.SEARCH_FACTOR)
        if not larger:
            return []
        victim = Victim(larger, self.victim.shape, self.victim.batch_size)
        answers = self._pool[1][: min(self.checked, POOL)]
        return [checks.larger_search(victim, self.images[: len(answers)], answers)]
