"""Colour photographs: every method beside two CNNs, the designs, the search, and a small set."""

import math
import tempfile
from fractions import Fraction
from pathlib import Path

import cyclopts
import numpy as np
import torch
from PIL import Image

import anasyn
from anasyn import EABS, Atlas
from anasyn.configs import as_flags, config_type
from anasyn.data.splits import Split
from benchmarks import rivals
from benchmarks.common import (
    accuracy,
    attacked,
    budget,
    evaluate,
    load_data,
    seconds,
    trained,
)
from benchmarks.tables import Table, percent

app = cyclopts.App()


def validation(data: str) -> tuple[Split, Split]:
    whole = load_data(data).train
    kept, held = whole.hold_out(min(0.2, 1500 / len(whole)), seed=1)
    return whole[kept], whole[held]


@app.command
def table(
    data: str,
    *models: str,
    attack: tuple[str, ...] = ("l2:0.5", "linf:8/255"),
    limit: int = 1000,
    images: int | None = None,
    updates: int | None = None,
    radius: str | None = None,
    attack_radius: float | None = None,
    lens: str | None = None,
    minutes: float = 1,
) -> None:
    """Methods, and rivals from `benchmarks.rivals`. Ours train for proofs at `radius`, or on
    adversarial examples at `attack_radius`.

    Accuracy is on `images` test images (by default all), and `limit` of them are attacked. A CNN
    trains for `minutes`, an adversarial one with 3 steps at L2 0.5.
    """
    train, test, _ = load_data(data)
    columns = "training (s)", "accuracy", "ms per image", "attacked", "robust", "proved", "flagged"
    results = Table(f"{data}-threats", "model", "threat", *columns, keys=2)
    given = {"lens": lens, "radius": radius, "attack_radius": attack_radius}
    aim = {name: value for name, value in given.items() if value}
    flags, aim = as_flags(aim), aim | ({"radius": float(Fraction(radius))} if radius else {})
    for name in models:
        if name in rivals.NAMES:
            model, taken = rivals.load(name, train, minutes, 0.5, 3), 60.0 * minutes
        else:
            model, taken = trained(train, config_type(name)(updates=updates, **aim))
        clean = evaluate(model, test, limit=images)
        for threat in attack:
            robust, proved, flagged = attacked(model, test, threat, limit)
            results.add(
                f"`{name} {flags}".strip() + "`",
                *(threat, taken, accuracy(clean), 1000 / clean.images_per_second, limit),
                *(robust, proved and proved_share(model, test, threat), flagged),
                sample=f"{len(clean.labels):,} test images",
                budget=f"{minutes:g} minutes" if name in rivals.NAMES else budget(model),
            )


def proved_share(model: anasyn.Classifier, test: Split, threat: str) -> dict:
    """Of all the test images, and not only of those attacked."""
    goal, right = anasyn.Threat.parse(threat), model.predict(test.images) == test.labels
    return percent((right & (model.certify(test.images, goal.norm) > goal.epsilon)).mean())


@app.command
def designs(data: str = "svhn-resplit", updates: int = 400) -> None:
    """Short generative runs and untrained atlases, judged on held-out training images."""
    (train, held), results = validation(data), Table("designs", "likelihood", "`eabs`", "`atlas`")
    for name, warp in (("pixels", 0), ("gain", 0), ("photo", 0), ("photo", 6)):
        brief = {"updates": updates, "discriminative": False, "bank": 300, "warp": warp}
        configs = (
            EABS(likelihood=name, **brief),
            None if warp else Atlas(likelihood=name, updates=0),
        )
        results.add(
            f"`{name}`" + ", with the warp" * bool(warp),
            *(config and accuracy(evaluate(trained(train, config)[0], held)) for config in configs),
            sample=f"{len(held):,} images held out of the training split",
            budget=f"{updates:,} updates for `eabs`, and none for the atlas",
        )


@app.command
def coverage(
    data: str = "svhn-resplit", updates: int = 400, images: int = 300, bank: int = 1000
) -> None:
    """Thesis 4.1's worry. A search misses if a far larger one ends over one nat lower."""
    train, held = validation(data)
    held = held[torch.randperm(len(held), generator=torch.Generator().manual_seed(0))[:images]]
    own = np.arange(len(held)), np.searchsorted(np.unique(train.labels), held.labels)
    banks = (math.ceil(bank / 100), math.ceil(bank / 10), bank)
    names = [*(f"bank {n:,}" for n in banks), f"{bank:,} and the encoder"]
    table = Table(
        "coverage", "latent size", *(f"{kind}{n}" for n in names for kind in ("", "missed: "))
    )
    for size in (8, 15, 32):
        brief = {"updates": updates, "discriminative": False, "bank": min(300, bank)}
        config = EABS(likelihood="photo", latent_size=size, **brief)
        model = trained(train, config)[0].with_search(shortlist="all")
        searches = [{"bank": n, "encoder": False} for n in banks] + [{"bank": bank}]
        results = [model.with_search(**search).classify(held.images) for search in searches]
        largest = model.with_search(bank=5 * bank, steps=20).classify(held.images)
        lowest = np.min([result.energies[own] for result in (largest, *results)], axis=0)
        missed = [(r.energies[own] > lowest + model.config.prior_weight).mean() for r in results]
        right = [(result.labels == held.labels).mean() for result in results]
        cells = (percent(share) for pair in zip(right, missed, strict=True) for share in pair)
        sample = f"{len(held):,} images held out of the training split"
        table.add(size, *cells, sample=sample, budget=budget(model))


@app.command
def engineer(
    *methods: str,
    data: str = "gtsrb-third",
    classes: int = 30,
    each: int = 30,
    minutes: float = 0.7,
) -> None:
    """A few pictures of some classes, in folders. The other classes should be rejected."""
    (whole, test, _), rng = load_data(data), np.random.default_rng(0)
    known = rng.permutation(np.unique(whole.labels))[:classes]
    tracks = np.arange(len(whole)) if whole.groups is None else whole.groups
    with tempfile.TemporaryDirectory() as folder:
        for label in known:
            rows = rng.permutation(np.flatnonzero(whole.labels == label))
            repeats = [(tracks[rows[:n]] == tracks[row]).sum() for n, row in enumerate(rows)]
            Path(folder, str(label)).mkdir()
            for row in rows[np.argsort(repeats, kind="stable")[:each]]:
                picture = Image.fromarray(whole.images[row].permute(1, 2, 0).numpy())
                picture.save(Path(folder, str(label), f"{row}.png"))
        files = sorted(Path(folder).glob("*/*.png"))
        train = Split.of(files, [int(file.parent.name) for file in files])
    test = test[torch.from_numpy(rng.permutation(len(test))[:4000])]
    inside, outside = (
        test[torch.from_numpy(np.flatnonzero(np.isin(test.labels, known) == side))]
        for side in (True, False)
    )
    sample = f"{len(inside):,} test images of known classes, and {len(outside):,} of others"
    columns = "training (s)", "accuracy", "known rejected", "others rejected"
    table = Table("few-signs", "model", *columns, "others, where 5% of known are")
    for name in methods or ("atlas", "eabs", "cnn"):
        if name == "cnn":
            networks: list[torch.nn.Module] = []
            taken = seconds(lambda: networks.append(rivals.train(train, minutes)))  # noqa: B023
            model, rejected = networks[0], [None, None]
            doubts = [
                -model(some.images / 255).softmax(1).amax(1).numpy() for some in (inside, outside)
            ]
        else:
            model, taken = trained(train, config_type(name)())
            results: list[anasyn.Classification] = [
                model.classify(s.images) for s in (inside, outside)
            ]
            rejected = [percent(result.rejected.mean()) for result in results]
            doubts = [result.novelty for result in results]
        clean, strict = evaluate(model, inside), (doubts[1] > np.quantile(doubts[0], 0.95)).mean()
        cells, spent = (accuracy(clean), *rejected, percent(strict)), f"{len(train):,} images"
        table.add(f"`{name}`", taken, *cells, sample=sample, budget=spent)


if __name__ == "__main__":
    app()
