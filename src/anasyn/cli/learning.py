"""The commands that learn from data."""

import itertools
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
    Switch,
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
    all: Switch = False,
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
        all: Train on the quarter that would be held out too. A test split of the data's own is not.
        seed: Seeds the weights, the batches and the validation split.
    """
    from anasyn.api.fitting import Fitting, starting_shape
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
        if shape := starting_shape(config):
            size = size or f"{shape.height}x{shape.width}"
            grey = shape.channels == 1 if grey is None else grey
        dataset, description = load_data(data, labelling, size, grey, hold_out=not all)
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
    if len(dataset.test):
        command = shlex.join(["anasyn", "evaluate", str(path), data, *flags])
        notify(f"To test it further: {command}")


def check(
    data: Data,
    /,
    *,
    json: Json = False,
    out: Path | None = None,
    size: Size = None,
    grey: Grey = None,
    seed: int = 0,
    device: Device = "auto",
    labelling: Labelling | None = None,
) -> None:
    """Say what the data holds, and find its copies and its wrong labels. No file of it changes.

    Args:
        out: A folder for a page that shows each suspect, and for the lists as JSON and CSV.
        seed: Seeds the cross-validation.
    """
    from anasyn.api.checking import check_data
    from anasyn.files import OutputFolder
    from anasyn.progress import notify
    from anasyn.report.folders import CHECK_NAMES, PAGE, write_check
    from anasyn.report.text import print_check

    with guarding(out):
        (train, test, _), description = load_data(data, labelling, size, grey, hold_out=False)
    folder = OutputFolder(out, *CHECK_NAMES) if out else None
    notify(*description)
    result = check_data(train.joined(test), len(train), seed, device, progress=True)
    if json:
        print_json(result.summary())
    else:
        print_check(result.summary())
    if folder:
        write_check(result, folder, stem_of(data), description)
        notify(f"Wrote {folder.path / PAGE}.")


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
    rivals: bool = True,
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
    """Train our methods, and what one would use instead. Print a table, and write a report.

    Args:
        methods: The default is all of them.
        attack: As for evaluate. The default is an L2 radius taken from the data.
        rivals: Add nearest neighbour, and a small CNN with and without adversarial training. Each
            CNN trains for as long as the slowest method.
        limit: The number of test images to attack. Accuracy is measured on all.
        seeds: Train each method this many times, and give means and standard deviations.
        updates: Train every method for this many updates, for a quick look.
        out: A folder for the report, the models and the table, by default DATA-comparison.
        seed: The first seed.
    """
    from anasyn.api.comparison import Comparing
    from anasyn.progress import notify
    from anasyn.workflows import finish_comparison

    path = out or _unfinished_folder(f"{stem_of(data)}-comparison")
    with guarding(path):
        dataset, description = load_data(data, labelling, size, grey)
    comparing = Comparing(
        dataset,
        [name for item in methods or CONFIGS for name in item.split(",")],
        {},
        attack or (),
        rivals=rivals,
        seeds=range(seed, seed + seeds),
        limit=limit,
        updates=updates,
        device=device,
        progress=True,
    )
    comparison = finish_comparison(comparing, path, stem_of(data), description)
    if json:
        print_json(comparison.summaries)
    else:
        print(comparison)
    notify(f"Wrote {path / 'report.html'}, with the table and the models beside it.")


def _unfinished_folder(name: str) -> Path:
    """A stopped comparison continues, and a finished one is never replaced unless it is named."""
    folders = (Path(f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    return next(folder for folder in folders if not (folder / "report.html").exists())
