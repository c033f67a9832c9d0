"""Train an atlas, and first choose its lens by short trials."""

from dataclasses import replace

import numpy as np

from anasyn import processes
from anasyn.classifiers.files import SavedModel
from anasyn.configs import Atlas
from anasyn.progress import notify
from anasyn.training.continuing import inherited
from anasyn.training.lens import train_lens
from anasyn.training.run import Run
from anasyn.training.subspace import train_subspace
from anasyn.training.trials import Trial, Trials, best_of

RADIUS_WEIGHTS = (0.3, 1.5)
"""Tried in turn, with blended pooling, for as long as the accuracy holds."""


def train_atlas(config: Atlas, run: Run) -> SavedModel:
    if run.earlier:
        config = inherited(config, run.earlier)
    elif config.lens == "auto":
        config = choose_lens(config, run)
        run = run.expecting("the lens", config)
    return (train_subspace if config.lens == "subspace" else train_lens)(config, run)


def choose_lens(config: Atlas, run: Run) -> Atlas:
    """One setting at a time, of those that the user left open."""
    only_trained = any(getattr(config, name) is not None for name in Atlas.lens_settings)
    if config.likelihood or config.start or (config.updates == 0 and not only_trained):
        return replace(config, lens="subspace")  # no other has those, or is of use untrained
    trials = Trials(config, run, train_atlas)
    contenders = [trials.run(config, lens=lens) for lens in ("shapes", "textures", "linear")]
    first = best_of(contenders)
    if (best := _with_best_invariances(first, trials)) is not first:
        contenders = [best]
    if not only_trained:
        contenders.append(trials.run(config, lens="subspace"))
    best = best_of(contenders)
    is_open = config.radius is None and config.radius_weight is None and not config.is_attacked
    if is_open and best.config.lens in ("shapes", "textures"):
        for weight in RADIUS_WEIGHTS:
            changes = {"pooling": config.pooling or "blend", "radius_weight": weight}
            contenders.append(trials.run(best.config, **changes))
            if (wider := best_of(contenders)) is best:
                break
            best = wider
    chosen = best.config
    if chosen.lens != "subspace" and chosen.mirror is None and trials.is_symmetric(best):
        chosen = replace(chosen, mirror=True)
    chosen = processes.from_main(lambda: chosen)
    if run.progress:
        notify(f"Chose {trials.described(chosen)}.")
    return chosen


def _with_best_invariances(best: Trial, trials: Trials) -> Trial:
    def may_try(name: str) -> bool:
        is_open = getattr(best.config, name) is None
        return is_open and best.clearly_beaten_by(np.ones(len(best.wins)))

    # Each of these gives up an invariance, so a lucky trial must not be enough.
    for name, value in {"light": True, "augment": 0.0}.items():
        if may_try(name):
            rival = trials.run(best.config, **{name: value})
            best = rival if best.clearly_beaten_by(rival.wins) else best
    # Clutter cures overfitting, so it helps a full run more than it does a trial.
    if may_try("clutter") and best.config.lens != "textures":
        rival = trials.run(best.config, clutter=True)
        best = rival if rival.wins.mean() > best.wins.mean() else best
    return best
