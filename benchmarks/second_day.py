"""What follows a first model: finding wrong labels, training further, and exporting."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np
import torch

import anasyn
from anasyn.data.splits import Split, indices_of
from benchmarks.common import PRINT_PEAK, budget, evaluate, load_data, process, seconds, trained
from benchmarks.lenses import FIT, drawn
from benchmarks.tables import Table, percent

app = cyclopts.App()

CHECK = f"""
import sys, json, torch, anasyn
data, _, seed = torch.load(sys.argv[1], weights_only=False)
suspects = anasyn.check(data.images, data.labels, groups=data.groups, seed=seed).suspects
open(sys.argv[2], "w").write(json.dumps([suspect.index for suspect in suspects]))
{PRINT_PEAK}
"""
WRONG_SHARE, READ_SHARE = 0.03, 0.045
"""Of the images: those that get another label, and the suspects that someone looks at."""
KNOWN_SHARE = 0.8
"""Of the classes, which a first model has before the others are added."""


@app.command
def check(*names: str, images: int = 1000, seeds: int = 3) -> None:
    """Plants wrong labels among some random training images, anew for each seed."""
    columns = "planted", "suspects read", "found among them", "suspects in all", "seconds"
    table = Table(
        "check", "data", "images", *columns, "default training (s)", "peak memory (MB)", keys=2
    )
    for name in names:
        whole, runs = load_data(name).train, []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            data = whole[torch.from_numpy(rng.permutation(len(whole))[:images])]
            classes, class_ids = np.unique(data.labels, return_inverse=True)
            planted, read = (round(share * len(data)) for share in (WRONG_SHARE, READ_SHARE))
            wrong = rng.permutation(len(data))[:planted]
            class_ids[wrong] += rng.integers(1, len(classes), planted)
            data = replace(data, labels=classes[class_ids % len(classes)])
            with tempfile.TemporaryDirectory() as folder:
                given, result = Path(folder, "data"), Path(folder, "result")
                torch.save((data, anasyn.Atlas(), seed), given)
                checking, _, peak = process("-c", CHECK, given, result)
                suspects = json.loads(result.read_text())
                training = process("-c", FIT, given, result)[0]
            found = int(np.isin(suspects[:read], wrong).sum())
            runs.append((found, len(suspects), checking, training, int(peak) / 1024))
        found, listed, checking, training, peaks = zip(*runs, strict=True)
        table.add(
            *(name, len(data), planted, read),
            *(", ".join(f"{count:,}" for count in counts) for counts in (found, listed)),
            *(float(np.mean(checking)), float(np.mean(training)), max(peaks)),
            sample=f"{seeds} seed{'s' * (seeds > 1)}",
            budget="the defaults",
        )


@app.command
def start(*names: str, seeds: int = 3, updates: int | None = None) -> None:
    """A first model lacks half of the pictures, or a fifth of the classes, and is given all.

    A name such as `svhn-resplit/100` keeps 100 random images a class, anew for each seed.
    """
    columns = "continued", "fresh", "seconds", "fresh (s)", "rejected", "fresh rejected"
    table, config = Table("start", "data", "gains", *columns, keys=2), anasyn.Atlas(updates=updates)
    for name in names:
        source, _, each = name.partition("/")
        (whole, test, _), runs = load_data(source), {"pictures": [], "classes": []}
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            data = drawn(whole, int(each or len(whole)), 0, rng)
            classes = rng.permutation(np.unique(data.labels))
            known = np.isin(data.labels, classes[: round(KNOWN_SHARE * len(classes))])
            fresh, fresh_seconds = trained(data, config, seed)
            for gain, kept in {"pictures": rng.random(len(data)) < 0.5, "classes": known}.items():
                first = trained(data[indices_of(kept)], config, seed)[0]
                model, taken = continued(first, data, config, seed)
                ours, theirs = (evaluate(some, test) for some in (model, fresh))
                shares = ours.rejected.mean(), theirs.rejected.mean()
                runs[gain].append((ours.accuracy, theirs.accuracy, taken, fresh_seconds, *shares))
        for gain, figures in runs.items():
            ours, theirs, taken, fresh_seconds, *rejected = np.transpose(figures)
            table.add(
                *(name, gain),
                *(percent(some.mean(), (some.min(), some.max())) for some in (ours, theirs)),
                *(float(taken.mean()), float(fresh_seconds.mean())),
                *(percent(some.mean()) for some in rejected),
                sample=f"{len(test):,} test images, {seeds} seeds",
                budget=f"{updates} updates" if updates else "the defaults",
            )


def continued(
    first: anasyn.Classifier, data: Split, config: anasyn.Atlas, seed: int
) -> tuple[anasyn.Classifier, float]:
    models = []
    with tempfile.TemporaryDirectory() as folder:
        first.save(path := Path(folder, "first"))
        options = {"method": replace(config, start=path), "groups": data.groups, "seed": seed}
        taken = seconds(lambda: models.append(anasyn.fit(data.images, data.labels, **options)))
    return models[0], taken


@app.command
def export(*names: str, updates: int | None = None) -> None:
    """The default model's ONNX file, and its radii beside those of `certify`."""
    import onnxruntime

    columns = "file (kB)", "same labels", "median radius", "that of `certify`"
    table = Table("export", "data", *columns)
    for name in names:
        train, test, _ = load_data(name)
        model = trained(train, anasyn.Atlas(updates=updates))[0]
        with tempfile.TemporaryDirectory() as folder:
            anasyn.export(model, path := Path(folder, "model.onnx"))
            session, size = onnxruntime.InferenceSession(path), path.stat().st_size
        images = model.prepare(test.images)
        labels, radii = session.run(["labels", "radii"], {"images": images.numpy()})
        table.add(
            *(name, size / 1000, percent((labels == model.predict(images)).mean())),
            *(float(np.median(some)) for some in (radii, model.certify(images))),
            sample=f"{len(test):,} test images",
            budget=budget(model),
        )


if __name__ == "__main__":
    app()
