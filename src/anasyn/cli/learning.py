"""The commands that learn from data."""

import itertools
import json as json_module
import shlex
from pathlib import Path
from typing import Literal

import anasyn
from anasyn.cli.common import (
    Data,
    Device,
    Grey,
    Json,
    Several,
    Size,
    TrainFlags,
    check_output,
    load_data,
    print_json,
    stem_of,
)
from anasyn.cli.settings import configure
from anasyn.configs import CONFIGS, DEFAULT_METHOD, Tree, config_type
from anasyn.errors import AnasynError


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
    settings: TrainFlags | None = None,
) -> None:
    """Train a classifier. If it is stopped, the same command continues.

    Args:
        method: atlas (the default: quick, with proved radii), abs, eabs, tree, code or latent.
        preset: Use the objective and the search as published.
        out: The model file, by default DATA-METHOD.safetensors. Its checkpoint lies beside it.
        seed: Seeds the weights, the batches and the validation split.
    """
    from anasyn.files import remove
    from anasyn.progress import notify

    config = configure(config_type(method or DEFAULT_METHOD), settings, paper=preset == "paper")
    path = out or Path(f"{stem_of(data)}-{config.name}.safetensors")
    check_output(path, data)
    checkpoint = path.with_name(path.name + ".checkpoint")
    if out is None and path.exists() and not checkpoint.exists():
        raise AnasynError(f"{path} exists. Name it with --out to replace it, or name another file.")
    split = load_data(data, size, grey).train
    why = "" if method else " (the default method)"
    notify(f"Training {config.name}{why} on {len(split):,} images, as {split.shape}.")
    model = anasyn.fit(
        split.images,
        split.labels,
        config,
        groups=split.groups,
        seed=seed,
        device=device,
        checkpoint=checkpoint,
    )
    model.save(path)
    remove(checkpoint)
    notify(f"Saved {path}. To test it: {shlex.join(['anasyn', 'evaluate', str(path), data])}")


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
) -> None:
    """Show the class tree that `train --method tree` would use, before training it.

    Args:
        splits: greedy, naive, or a JSON file with a nested list of class names.
        out: Draw the tree and the classes' latents in this picture file.
        updates: As for train. The autoencoder that compares the classes takes at most 1,000.
        seed: As for train.
    """
    from anasyn.api.splitting import find_splits
    from anasyn.report.figures import check_format, save_figure
    from anasyn.report.text import print_tree
    from anasyn.report.trees import boxes_of, draw_splits

    if out:
        check_format(out)
        check_output(out, data)
    config = Tree(splits=splits, updates=updates)
    found = find_splits(load_data(data, size, grey).train, config, seed=seed, device=device)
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
    from anasyn.api.comparison import compare, summarise
    from anasyn.files import write_atomically
    from anasyn.progress import notify
    from anasyn.report.advice import advise
    from anasyn.report.page import comparison_page
    from anasyn.report.plots import plot_curves
    from anasyn.report.text import print_comparison

    folder = out or _unfinished_folder(f"{stem_of(data)}-comparison")
    trials = compare(
        load_data(data, size, grey),
        [name for item in methods or CONFIGS for name in item.split(",")],
        attack or (),
        seeds=range(seed, seed + seeds),
        limit=limit,
        updates=updates,
        device=device,
        out=folder,
    )
    summaries = [{"method": name} | summarise(runs) for name, runs in trials.items()]
    firsts = {name: runs[0] for name, runs in trials.items()}
    write_atomically(folder / "comparison.json", json_module.dumps(summaries, indent=2).encode())
    plot_curves({name: trial.attacked for name, trial in firsts.items()}, folder)
    write_atomically(folder / "report.html", comparison_page(stem_of(data), firsts, summaries))
    if json:
        print_json(summaries)
    else:
        print_comparison(summaries)
        print("\n" + " ".join(advise(summaries)))
    notify(f"Wrote {folder / 'report.html'}, with the models beside it.")


def _unfinished_folder(name: str) -> Path:
    """A stopped comparison continues, and a finished one is never replaced unless it is named."""
    folders = (Path(f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    return next(folder for folder in folders if not (folder / "report.html").exists())
