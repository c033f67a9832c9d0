"""The default atlas on small sets of real pictures, beside a small CNN, and what size buys."""

import tempfile
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np
import torch

import anasyn
from anasyn.configs import as_flags
from anasyn.data.images import to_unit
from anasyn.data.splits import Split
from anasyn.rivals.cnn import for_seconds, train_cnn
from benchmarks.common import (
    PRINT_PEAK,
    budget,
    data_path,
    evaluate,
    load_data,
    process,
    proved_radii,
    trained,
)
from benchmarks.tables import Table, percent

app = cyclopts.App()

BRIGHTNESSES = (0.7, 1.3)
FIT = f"""
import sys, torch, anasyn
data, config, seed = torch.load(sys.argv[1], weights_only=False)
anasyn.fit(data.images, data.labels, config, groups=data.groups, seed=seed).save(sys.argv[2])
{PRINT_PEAK}
"""
"""In a process of its own, so that time and memory are those that a user would see."""


@app.command
def few(*names: str, wrong: float = 0, seeds: int = 3, updates: int | None = None) -> None:
    """A name such as `gtsrb-third/30` keeps 30 random images a class, anew for each seed.

    `wrong` is the share of training images that get another class's label. The CNN trains for as
    long as the atlas took.
    """
    lights = (f"at {brightness} times the brightness" for brightness in BRIGHTNESSES)
    columns = "accuracy", "small CNN", *lights, "median radius", "seconds", "peak memory (MB)"
    table = Table("lenses-few", "data", *columns, "chose")
    for name in names:
        source, _, each = name.partition("/")
        whole, test, _ = load_data(source)
        shares, radii, costs, choices = [], [], [], []
        for seed in range(seeds):
            train = drawn(whole, int(each or len(whole)), wrong, np.random.default_rng(seed))
            with tempfile.TemporaryDirectory() as folder:
                torch.save((train, anasyn.Atlas(updates=updates), seed), Path(folder, "data"))
                taken, _, peak = process("-c", FIT, Path(folder, "data"), Path(folder, "m"))
                costs.append((taken, int(peak) / 1024))
                model = anasyn.load(Path(folder, "m"))
            lit = (
                replace(test, images=(b * to_unit(test.images)).clamp(max=1)) for b in BRIGHTNESSES
            )
            pairs = (model, test), (train_cnn(train, for_seconds(taken), seed=seed), test)
            shares.append([evaluate(*p).accuracy for p in (*pairs, *((model, s) for s in lit))])
            radii.append(median_radius(model, test))
            chosen = {key: getattr(model.config, key) for key in ("lens", "pooling", "light")}
            choices.append(f"`{as_flags({key: v for key, v in chosen.items() if v})}`")
        table.add(
            name + f", {wrong:.0%} wrong labels" * bool(wrong),
            *(percent(np.mean(some), (min(some), max(some))) for some in np.transpose(shares)),
            *(
                float(np.mean(radii)),
                *np.max(costs, axis=0).tolist(),
                ", ".join(dict.fromkeys(choices)),
            ),
            sample=f"{len(test):,} test images, {seeds} seeds",
            budget=(f"{updates} updates" if updates else "the defaults")
            + f", on {len(train):,} images",
        )


@app.command
def sizes(data: str, lens: str, size: tuple[int, ...] = (32, 48, 64, 128), seeds: int = 3) -> None:
    """One lens at each size, judged on another quarter of the training images for each seed."""
    table = Table("lenses-sizes", "data", "size", "accuracy", "median radius", "seconds", keys=2)
    for side in size:
        whole, runs = anasyn.load_data(data_path(data), size=side).train, []
        for seed in range(seeds):
            train, held = (
                whole[rows] for rows in whole.hold_out(0.25, seed, keys=torch.arange(len(whole)))
            )
            model, taken = trained(train, anasyn.Atlas(lens=lens), seed)
            runs.append((evaluate(model, held).accuracy, median_radius(model, held), taken))
        shares, *others = np.transpose(runs)
        table.add(
            f"{data}, `{lens}`",
            side,
            percent(shares.mean(), (shares.min(), shares.max())),
            *(float(some.mean()) for some in others),
            sample=f"{len(held):,} images held out of the training split, {seeds} seeds",
            budget=budget(model),
        )


def drawn(whole: Split, each: int, wrong: float, rng: np.random.Generator) -> Split:
    classes, class_ids = np.unique(whole.labels, return_inverse=True)
    members = (np.flatnonzero(class_ids == class_id) for class_id in range(len(classes)))
    rows = np.concatenate([rng.permutation(some)[:each] for some in members])
    spoiled = rng.permutation(len(rows)) < wrong * len(rows)
    class_ids = class_ids[rows] + spoiled * rng.integers(1, len(classes), len(rows))
    return replace(whole[torch.from_numpy(rows)], labels=classes[class_ids % len(classes)])


def median_radius(model: anasyn.Classifier, test: Split) -> float:
    return float(np.median(proved_radii(model, test)))


if __name__ == "__main__":
    app()
