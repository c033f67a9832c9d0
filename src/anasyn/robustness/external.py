"""Other people's attacks, from the extra `attacks`: AutoAttack and foolbox."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from anasyn.robustness.verifier import Verifier
from anasyn.robustness.victim import Victim
from anasyn.seeds import seed_for

AUTOATTACK_NORMS = {"l1": "L1", "l2": "L2", "linf": "Linf"}


def autoattack(verifier: Verifier, part: Literal["apgd", "fab", "square"], queries: int) -> None:
    """One part of AutoAttack's standard version (Croce and Hein 2020), for 2 classes or more."""
    from pyautoattack import AutoAttack

    rows, classes = verifier.standing(), verifier.clean_logits.shape[1]
    if len(rows) == 0 or verifier.threat.norm not in AUTOATTACK_NORMS:
        return
    suite = AutoAttack(
        _Adapter(verifier.victim).eval(),
        norm=AUTOATTACK_NORMS[verifier.threat.norm],
        eps=verifier.threat.epsilon,
        device=rows.device,
        seed=seed_for(verifier.seeds[0], part),
    )
    suite.attacks_to_run = {"apgd": ["apgd-ce", "apgd-t"], "fab": ["fab-t"]}.get(part, [part])
    for targeted in (suite.apgd_targeted, suite.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
    suite.square.n_queries = queries
    suite.logger = logging.Logger("quiet", logging.ERROR)
    with _private_state(verifier, part):
        images = verifier.images[rows].unflatten(1, verifier.victim.shape)
        examples, _ = suite.run_standard_evaluation(images, verifier.class_ids[rows])
    # Its examples overshoot the radius by rounding.
    inside = verifier.norm.project(examples.flatten(1), images.flatten(1), verifier.radii(rows))
    verifier.submit(part, rows, inside)
    verifier.submit(part, rows, examples.flatten(1))


def decision_based(verifier: Verifier, queries: int) -> None:
    """foolbox's attacks that see only the answer, each started from the closest known example."""
    import foolbox

    attacks, norm = foolbox.attacks, verifier.threat.norm
    chosen = {}
    if norm == "l2":
        chosen["boundary"] = attacks.BoundaryAttack(steps=queries // 2)
    if norm in ("l2", "linf"):
        chosen["hop skip jump"] = attacks.HopSkipJumpAttack(
            steps=max(1, queries // 250), max_gradient_eval_steps=100, constraint=norm
        )
    else:
        chosen["pointwise"] = attacks.PointwiseAttack()
    for name, attack in chosen.items():
        rows = verifier.standing()
        if len(rows) == 0:
            return
        # foolbox stops on a start that is not adversarial, and these lie near the boundary.
        starts = verifier.findings.examples[rows]
        clear = verifier.victim.margins(starts, verifier.class_ids[rows]) < -1e-4
        if not clear.any():
            return
        rows, shape = rows[clear], verifier.victim.shape
        model = foolbox.PyTorchModel(_Adapter(verifier.victim).eval(), (0, 1), device=rows.device)
        with _private_state(verifier, name):
            examples = attack.run(
                model,
                verifier.images[rows].unflatten(1, shape),
                verifier.class_ids[rows],
                starting_points=starts[clear].unflatten(1, shape),
            )
        verifier.submit(name, rows, examples.flatten(1).clamp(0, 1))


class _Adapter(nn.Module):
    """The victim, in its own batches. AutoAttack's targeted loss reads the four highest logits,
    so a model with fewer classes gets two more that never win.
    """

    def __init__(self, victim: Victim) -> None:
        super().__init__()
        self.victim = victim

    def forward(self, images: Tensor) -> Tensor:
        batches = images.nan_to_num().clamp(0, 1).split(self.victim.batch_size)
        logits = torch.cat([self.victim.call(batch.flatten(1)) for batch in batches])
        if logits.shape[1] < 4:
            lowest = logits.detach().amin(dim=1, keepdim=True)
            logits = torch.cat([logits, lowest - 1, lowest - 2], dim=1)
        return logits


@contextmanager
def _private_state(verifier: Verifier, name: str) -> Iterator[None]:
    """Both libraries use the global generators, and AutoAttack also takes over the trace hook."""
    seed, tracer = seed_for(verifier.seeds[0], name), sys.gettrace()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        sys.settrace(tracer)
