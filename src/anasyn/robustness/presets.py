"""Which attacks run, in what order and for how long."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from anasyn.classifiers.redrawer import Margins
from anasyn.classifiers.tree import TreeClassifier
from anasyn.errors import AnasynError, require
from anasyn.robustness import external
from anasyn.robustness.gradient_attacks import (
    SLACK,
    lower_margin,
    lower_radius,
    plain,
    random_starts,
    smoothed,
    unrolled,
)
from anasyn.robustness.line_attacks import blend, latent_descent
from anasyn.robustness.random_search import random_search
from anasyn.robustness.verifier import Verifier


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
    rivals, points = (part[rows] for part in _pgd(verifier, preset, checked))
    lower_radius(verifier, rows, plain(verifier, rows, rivals), points, 2 * preset.steps)
    if verifier.victim.redrawer:
        latent_descent(verifier, rows, rivals)
    if preset.exhaustive:
        external.autoattack(verifier, "apgd", preset.queries)
        external.autoattack(verifier, "fab", preset.queries)

    before = verifier.findings.distances.clone()
    blend(verifier, rows, *pool)
    # Where gradients mislead near the image, they may still lead inwards from far away.
    rows = (verifier.findings.distances < before).nonzero()[:, 0]
    if len(rows):
        gradients = plain(verifier, rows, verifier.findings.answers[rows])
        lower_radius(verifier, rows, gradients, verifier.findings.examples[rows], 2 * preset.steps)

    if preset.exhaustive:
        external.autoattack(verifier, "square", preset.queries)
        external.decision_based(verifier, preset.queries)
    rows = verifier.standing()
    if len(rows := rows[rows < checked]):
        random_search(verifier, rows, preset.queries)
    if verifier.threat.attack:
        _own(verifier)


def _pgd(verifier: Verifier, preset: Preset, checked: int) -> tuple[Tensor, Tensor]:
    """Every run within the fixed radius. Returns each image's nearest rival and best point."""
    others = verifier.clean_logits.scatter(1, verifier.targets[:, None], -torch.inf)
    model = verifier.victim.redrawer
    scores = model.rank_rivals(others, verifier.targets) if model else others
    # A tree has few rivals worth a run, and each is a node that must not be left out.
    worthy = int((scores > -torch.inf).sum(1).max())
    count = worthy if isinstance(model, TreeClassifier) else min(preset.rivals, worthy)
    scores, ranked = scores.topk(max(1, count))
    ranked = ranked.where(scores > -torch.inf, ranked[:, :1])
    best_rivals, best_points = ranked[:, 0].clone(), verifier.images.clone()
    lowest = torch.full_like(best_points[:, 0], torch.inf)
    nearest, least_kept = best_rivals.clone(), lowest.clone()
    clean_margins = verifier.clean_logits.gather(1, verifier.targets[:, None]) - others

    def run(name: str, rivals: Tensor | None, starts: Tensor, first: int = len(ranked)) -> None:
        rows = verifier.standing()
        if len(rows := rows[rows < first]) == 0:
            return
        kind = {"pgd": plain, "smoothed pgd": smoothed, "unrolled pgd": unrolled}[name]
        gradients = kind(verifier, rows, None if rivals is None else rivals[rows])
        margins, points = lower_margin(
            verifier, rows, gradients, starts[rows], verifier.radii(rows), preset.steps
        )
        claimed = margins < SLACK
        verifier.submit(name, rows[claimed], points[claimed])
        if rivals is not None:
            # A rival that closes most of its margin is the nearest, even if another ends lower.
            kept = margins / clean_margins[rows, rivals[rows]]
            nearest[rows] = rivals[rows].where(kept < least_kept[rows], nearest[rows])
            least_kept[rows] = least_kept[rows].fmin(kept)
        better = margins < lowest[rows]
        rows = rows[better]
        lowest[rows], best_points[rows] = margins[better], points[better]
        if rivals is not None:
            best_rivals[rows] = rivals[rows]

    for rivals in ranked.T:
        run("pgd", rivals, verifier.images)
    for restart in range(preset.restarts):
        run("pgd", best_rivals, random_starts(verifier, torch.arange(len(ranked)), restart))
    run("pgd", None, best_points)  # the whole model, shortlist and all
    for name, door in model.side_doors().items() if model else ():
        _side_door(verifier, preset, name, door, best_rivals)
    if preset.exhaustive:
        run("smoothed pgd", None, verifier.images)
        run("smoothed pgd", best_rivals, best_points)
        if verifier.victim.redrawer:
            run("unrolled pgd", best_rivals, best_points)
    elif not verifier.victim.thresholded:  # there, choosing pixels already sees past the step
        run("smoothed pgd", best_rivals, verifier.images, checked)
    broken = verifier.findings.broken_by > 0
    return verifier.findings.answers.where(broken, nearest), best_points


def _side_door(
    verifier: Verifier, preset: Preset, name: str, door: Margins, rivals: Tensor
) -> None:
    """Mislead the search itself, and from there go on against the whole model."""
    rows = verifier.standing()
    if len(rows) == 0:
        return
    misleading = partial(
        verifier.victim.gradients, targets=verifier.targets[rows], rivals=rivals[rows], door=door
    )
    points, radii = verifier.images[rows], verifier.radii(rows)
    for gradients in (misleading, plain(verifier, rows, None)):
        _, points = lower_margin(verifier, rows, gradients, points, radii, preset.steps)
        verifier.submit(name, rows, points)


def _own(verifier: Verifier) -> None:
    rows, threat = verifier.correct(), verifier.threat
    assert threat.attack
    images = verifier.images[rows].unflatten(1, verifier.victim.shape)
    with torch.enable_grad():
        claims = threat.attack(
            verifier.victim.module, images, verifier.targets[rows], threat.epsilon
        )
    if not (isinstance(claims, Tensor) and claims.shape == images.shape):
        raise AnasynError(f"Your attack must return a tensor of shape {tuple(images.shape)}.")
    verifier.submit("own", rows, claims.detach().flatten(1).to(images))
