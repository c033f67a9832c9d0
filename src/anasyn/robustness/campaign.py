"""Attack one model on one sample, block by block, and put the results together."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.pipelines.base import Radii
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
"""Images among which the blend attack looks for the nearest with another answer."""


class Campaign:
    """`images` are flat and on the model's device. `seeds` holds one seed per image."""

    def __init__(
        self,
        victim: Victim,
        images: Tensor,
        class_ids: Tensor,
        seeds: list[int],
        preset: Preset,
    ) -> None:
        self.victim, self.preset = victim, preset
        self.images, self.class_ids, self.seeds = images, class_ids, seeds
        self.checked = min(preset.checked, len(images))

    def run(self, threat: Threat, saved: Blocks, *, progress: bool) -> Robustness:
        starts = range(0, len(self.images), BLOCK)
        tasks = {self._key(threat, start): partial(self._block, threat, start) for start in starts}
        # Nothing identifies a user's function from one run to the next.
        known = self._identity and not threat.attack
        results = (saved if known else Blocks(None)).resume(tasks)
        blocks = [next(results) for _ in track(starts, f"Attacking {threat}", show=progress)]
        findings = Findings(*(torch.cat([b[name] for b in blocks]) for name in Findings._fields))
        survivors = sum(int(block["survivors"]) for block in blocks)
        signs = [
            checks.gradient_free(findings, self.checked),
            checks.huge_radius(survivors, self.checked),
            *self._search_checks,
        ]
        pipeline, correct = self.victim.pipeline, findings.distances.numpy() > 0
        estimates = certificates = None
        if threat.norm == "l2" and (estimator := pipeline.radius_estimator()):
            estimates = correct * self._radii(estimator)
        if threat.norm in pipeline.certified_norms and (prover := pipeline.prover(threat.norm)):
            certificates = correct * self._radii(prover)
            signs.append(checks.inside_certificates(findings.distances, torch.tensor(certificates)))
        return Robustness(
            threat=threat,
            distances=findings.distances.numpy(),
            examples=findings.examples.unflatten(1, self.victim.shape).numpy(),
            answers=self.victim.classes[findings.answers.numpy()],
            broken_by=np.array(ATTACKS)[findings.broken_by.numpy()],
            checks=signs,
            estimates=estimates,
            certificates=certificates,
        )

    def _radii(self, radii: Radii) -> NDArray[Any]:
        return torch.cat([radii(block) for block in self.images.split(BLOCK)]).cpu().numpy()

    def _block(self, threat: Threat, start: int) -> Block:
        rows, checked = slice(start, start + BLOCK), self.checked - start
        verifier = Verifier(
            self.victim, threat, self.images[rows], self.class_ids[rows], self.seeds[rows]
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
    def _identity(self) -> str | None:
        model, sample = self.victim.identity(), (self.images, self.class_ids, self._pool[1])
        return model and digest(sample, (model, self.preset, self.seeds))

    def _key(self, threat: Threat, start: int) -> str:
        return digest((), (self._identity, threat, start))[:24]

    @cached_property
    def _search_checks(self) -> list[checks.Check]:
        if (victim := self.victim.with_larger_search(checks.SEARCH_FACTOR)) is None:
            return []
        answers = self._pool[1][: min(self.checked, POOL)]
        return [checks.larger_search(victim, self.images[: len(answers)], answers)]
