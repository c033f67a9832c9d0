"""The commands that learn from data."""

import itertools
import json as json_module
import os
import shlex
from pathlib import Path
from typing import Literal

from anasyn.cli.common import (
    Data,
    Device,
    Grey,
    Json,
    Labelling,
    Several,
    Size,
    TrainFlags,
    load_data,
    print_json,
    stem_of,
    writing,
)
from anasyn.cli.settings import configure, given
from anasyn.configs import CONFIGS, DEFAULT_METHOD, Tree, config_type
from anasyn.errors import AnasynError
from anasyn.guard import guarding


def train(
    data: Data,
    /,
    *,
    method: str | None = None,
    preset: Literal["paper"] | None = None,
    out: Path | None = None,
    size: Size = None,
    grey: Grey = None,
    seed: int = 0,
    device: Device = "auto",
    labelling: Labelling | None = None,
    settings: TrainFlags | None = None,
) -> None:
    """Train a classifier. If it is stopped, the same command continues.

    Args:
        method: atlas (the default: quick, with proved radii), abs, eabs, tree, code or latent.
        preset: Use the objective and the search as published.
        out: The model file, by default DATA-METHOD.safetensors. Its checkpoint lies beside it.
        seed: Seeds the weights, the batches and the validation split.
    """
    from anasyn.api.fitting import Fitting
    from anasyn.files import is_stream, remove
    from anasyn.progress import notify
    from anasyn.report.summaries import describe_model

    config = configure(config_type(method or DEFAULT_METHOD), settings, paper=preset == "paper")
    path = out or Path(f"{stem_of(data)}-{config.name}.safetensors")

    def check_replaceable() -> None:
        if out is None and os.path.lexists(path):
            raise AnasynError(f"{path} exists. Name it with --out to replace it, or name another.")

    check_replaceable()
    with writing(path, is_model=True):
        dataset, description = load_data(data, labelling, size, grey)
        checkpoint = None if is_stream(path) else Path(f"{path}.checkpoint")
        fitting = Fitting(dataset.train, config, seed, device, checkpoint)
        notify(*description, f"Training {config.name}{' (the default method)' * (not method)}.")
        model = fitting.finish()
    check_replaceable()  # another run may have finished meanwhile
    model.save(path)
    if checkpoint:
        remove(checkpoint)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given(labelling).items()]
    notify(f"Saved {path}.")
    notify(*describe_model(model, config, dataset))
    notify(f"To test it further: {shlex.join(['anasyn', 'evaluate', str(path), data, *flags])}")


def splits(
    data: Data,
    /,
    *,
    splits: str = "greedy",
    out: Path | None = None,
    json: Json = False,
    updates: int | None = None,
    size: Size = None,
    grey: Grey = None,
    seed: int = 0,
    device: Device = "auto",
    labelling: Labelling | None = None,
) -> None:
    """Show the class tree that `train --method tree` would use, before training it.

    Args:
        splits: greedy, naive, or a JSON file with a nested list of class names.
        out: Draw the tree and the classes' latents in this picture file.
        updates: As for train. The autoencoder that compares the classes takes at most 1,000.
        seed: As for train.
    """
    from anasyn.api.splitting import find_splits
    from anasyn.progress import notify
    from anasyn.report.figures import check_format, save_figure
    from anasyn.report.text import print_tree
    from anasyn.report.trees import boxes_of, draw_splits

    if out:
        check_format(out)
    config = Tree(splits=splits, updates=updates)
    with writing(out):
        dataset, description = load_data(data, labelling, size, grey)
        found = find_splits(dataset.train, config, seed=seed, device=device)
    notify(*description)
    if out:
        save_figure(draw_splits(found), out)
    if json:
        print_json(found.tree)
    else:
        print_tree([(box.left, box.right, box.note) for box in boxes_of(found)])


def compare(
    data: Data,
    /,
    *,
    methods: Several = None,
    attack: Several = None,
    limit: int = 100,
    seeds: int = 1,
    updates: int | None = None,
    json: Json = False,
    out: Path | None = None,
    size: Size = None,
    grey: Grey = None,
    seed: int = 0,
    device: Device = "auto",
    labelling: Labelling | None = None,
) -> None:
    """Train several methods on the same data. Print one table, and write one HTML report.

    Args:
        methods: The default is all of them.
        attack: As for evaluate. The default is an L2 radius taken from the data.
        limit: The number of test images to attack. Accuracy is measured on all.
        seeds: Train each method this many times, and give means and standard deviations.
        updates: Train every method for this many updates, for a quick look.
        out: A folder for the report, the models and the table, by default DATA-comparison.
        seed: The first seed.
    """
    from anasyn.api.comparison import Comparison, summarise
    from anasyn.files import OutputFolder
    from anasyn.progress import notify
    from anasyn.report.advice import advise
    from anasyn.report.figures import encoded
    from anasyn.report.page import comparison_page
    from anasyn.report.plots import draw_curves
    from anasyn.report.text import print_comparison
    from anasyn.robustness.audit import Blocks

    path = out or _unfinished_folder(f"{stem_of(data)}-comparison")
    with guarding(path):
        dataset, description = load_data(data, labelling, size, grey)
    comparison = Comparison(
        dataset,
        [name for item in methods or CONFIGS for name in item.split(",")],
        attack or (),
        seeds=range(seed, seed + seeds),
        limit=limit,
        updates=updates,
        device=device,
    )
    curves = [f"{threat.file_stem}-curve.png" for threat in comparison.plan.threats]
    folder = OutputFolder(path, "comparison.json", "report.html", *curves, *comparison.runs)
    notify(*description)
    trials = comparison.run(folder, blocks := Blocks(path))
    summaries = [{"method": name} | summarise(runs) for name, runs in trials.items()]
    firsts = {name: runs[0] for name, runs in trials.items()}
    folder.write("comparison.json", json_module.dumps(summaries, indent=2).encode())
    for number, curve in enumerate(curves):
        results = {name: trial.attacked.attacks[number] for name, trial in firsts.items()}
        folder.write(curve, encoded(draw_curves(results)))
    folder.write("report.html", comparison_page(stem_of(data), firsts, summaries))
    blocks.remove()
    if json:
        print_json(summaries)
    else:
        print_comparison(summaries)
        print("\n" + " ".join(advise(summaries)))
    notify(f"Wrote {path / 'report.html'}, with the models beside it.")


def _unfinished_folder(name: str) -> Path:
    """A stopped comparison continues, and a finished one is never replaced unless it is named."""
    folders = (Path(f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    return next(folder for folder in folders if not (folder / "report.html").exists())
