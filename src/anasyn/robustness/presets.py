"""Which attacks run, in what order and for how long."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anasyn.errors import AnasynError, require
from anasyn.robustness import external
from anasyn.robustness.gradient_attacks import (
    Attempt,
    best_of,
    fixed_radius,
    minimum_norm,
    random_starts,
    smoothed,
)
from anasyn.robustness.line_attacks import blend, latent_descent
from anasyn.robustness.random_search import random_search
from anasyn.robustness.verifier import Verifier

CLOSE_SECOND = 0.8
"""The minimum-norm attack also aims at a second rival, if PGD closed this share as much of its
margin as of the first's."""


@dataclass(frozen=True)
class Preset:
    steps: int
    """Of each gradient attack."""
    rivals: int
    """The classes, highest clean logit first, that PGD aims at."""
    restarts: int
    """From random points, at the rival that came closest."""
    queries: int
    """Of each gradient-free attack."""
    checked: int
    """The images, from the start of the sample, that get the random search and the checks."""
    exhaustive: bool
    """Smooth the gradients of all images, and add unrolled ones, AutoAttack and foolbox."""


PRESETS = {
    "quick": Preset(steps=20, rivals=4, restarts=1, queries=50, checked=100, exhaustive=False),
    "thorough": Preset(
        steps=100, rivals=9, restarts=3, queries=5000, checked=1000, exhaustive=True
    ),
}


def choose_preset(preset: str | Preset) -> Preset:
    if not isinstance(preset, Preset):
        if preset not in PRESETS:
            raise AnasynError(f"There is no preset {preset!r}. Use {' or '.join(PRESETS)}.")
        preset = PRESETS[preset]
    if preset.exhaustive:
        require("attacks", "foolbox", "pyautoattack")
    return preset


def attack(verifier: Verifier, preset: Preset, checked: int, pool: tuple[Tensor, Tensor]) -> None:
    """Run every attack of `preset`. `pool` holds other images and the model's answers to them.

    Plain gradients go first, so whatever the later attacks break, they missed.
    """
    rows = verifier.correct()
    if len(rows) == 0:
        return
    attempts = _at_rivals(verifier, preset)
    _go_on_from(verifier, preset, best := best_of(attempts), checked)
    nearest, second, in_doubt = _nearest_rivals(verifier, attempts)
    broken = verifier.findings.broken_by > 0
    rivals = verifier.findings.answers.where(broken, nearest)
    starts = verifier.findings.examples.where(broken[:, None], best.points)
    minimum_norm(verifier, rows, rivals, starts, 2 * preset.steps)
    minimum_norm(verifier, rows[(in_doubt & ~broken)[rows]], second, starts, 2 * preset.steps)
    if verifier.victim.pipeline.searches_latents:
        latent_descent(verifier, rows, rivals[rows])
    if preset.exhaustive:
        external.autoattack(verifier, "apgd", preset.queries)
        external.autoattack(verifier, "fab", preset.queries)

    before = verifier.findings.distances.clone()
    blend(verifier, rows, *pool)
    # Where gradients mislead near the image, they may still lead inwards from far away.
    rows = (verifier.findings.distances < before).nonzero()[:, 0]
    found = verifier.findings
    minimum_norm(verifier, rows, found.answers.clone(), found.examples, 2 * preset.steps)

    if preset.exhaustive:
        external.autoattack(verifier, "square", preset.queries)
        external.decision_based(verifier, preset.queries)
    rows = verifier.standing()
    if len(rows := rows[rows < checked]):
        random_search(verifier, rows, preset.queries)
    if verifier.threat.attack:
        _own(verifier)


def _at_rivals(verifier: Verifier, preset: Preset) -> list[Attempt]:
    """PGD at each likely rival, and then from random starts at the one that came closest."""

    def attempt(rivals: Tensor, starts: Tensor) -> Attempt:
        rows = verifier.standing()
        margin = verifier.victim.margin(verifier.class_ids[rows], rivals[rows])
        return Attempt(rivals, *fixed_radius(verifier, "pgd", rows, margin, starts, preset.steps))

    others = verifier.clean_logits.scatter(1, verifier.class_ids[:, None], -torch.inf)
    pipeline = verifier.victim.pipeline
    scores, count = pipeline.rival_scores(others, verifier.class_ids, preset.rivals)
    scores, ranked = scores.topk(max(1, min(count, int((scores > -torch.inf).sum(1).max()))))
    ranked = ranked.where(scores > -torch.inf, ranked[:, :1])
    attempts = [attempt(rivals, verifier.images) for rivals in ranked.T]
    for restart in range(preset.restarts):
        attempts.append(attempt(best_of(attempts).rivals, random_starts(verifier, restart)))
    return attempts


def _go_on_from(verifier: Verifier, preset: Preset, best: Attempt, checked: int) -> None:
    """PGD against the whole model, against its search, and with other kinds of gradient."""
    victim, images = verifier.victim, verifier.images

    def run(name: str, rivals: Tensor | None, starts: Tensor, first: int = len(images)) -> None:
        rows = verifier.standing()
        if len(rows := rows[rows < first]):
            aims = verifier.class_ids[rows], None if rivals is None else rivals[rows]
            margin = victim.margin(*aims, unrolled=name == "unrolled pgd")
            margin = smoothed(verifier, rows, margin) if name == "smoothed pgd" else margin
            fixed_radius(verifier, name, rows, margin, starts, preset.steps)

    run("pgd", None, best.points)
    for name, loss in victim.pipeline.search_attack_losses().items():
        rows = verifier.standing()
        misleading = victim.batched(loss, verifier.class_ids[rows], best.rivals[rows])
        run(name, None, fixed_radius(verifier, name, rows, misleading, images, preset.steps)[1])
    if preset.exhaustive:
        run("smoothed pgd", None, images)
        run("smoothed pgd", best.rivals, best.points)
        if victim.pipeline.searches_latents:
            run("unrolled pgd", best.rivals, best.points)
    elif not victim.pipeline.threshold:  # there, choosing pixels already sees past the step
        run("smoothed pgd", best.rivals, images, checked)


def _nearest_rivals(verifier: Verifier, attempts: list[Attempt]) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's nearest two rivals, and whether the second came close.

    The nearest is the one that lost the largest share of its margin, even if another ended lower.
    """
    rivals, margins = (torch.stack([a[n] for a in attempts], dim=1) for n in (0, 1))
    logits = verifier.clean_logits
    clean = logits.gather(1, verifier.class_ids[:, None]) - logits.gather(1, rivals)
    lost = (1 - margins / clean).where(margins.isfinite(), -torch.inf)  # (images, attempts)
    most, place = lost.max(dim=1, keepdim=True)
    nearest = rivals.gather(1, place)
    next_most, place = lost.masked_fill(rivals == nearest, -torch.inf).max(dim=1, keepdim=True)
    return nearest[:, 0], rivals.gather(1, place)[:, 0], (next_most > CLOSE_SECOND * most)[:, 0]


def _own(verifier: Verifier) -> None:
    rows, threat = verifier.correct(), verifier.threat
    assert threat.attack
    images = verifier.images[rows].unflatten(1, verifier.victim.shape)
    with torch.enable_grad():
        claims = threat.attack(
            verifier.victim.module, images, verifier.class_ids[rows], threat.epsilon
        )
    if not (isinstance(claims, Tensor) and claims.shape == images.shape):
        raise AnasynError(f"Your attack must return a tensor of shape {tuple(images.shape)}.")
    verifier.submit("own", rows, claims.detach().flatten(1).to(images))
