"""Colour photographs: every method beside two CNNs, the designs, the search, and a small set."""

import tempfile
from pathlib import Path

import cyclopts
import numpy as np
import torch
from PIL import Image

import anasyn
from anasyn import EABS, Atlas
from anasyn.configs import CONFIGS, config_type
from anasyn.data.splits import Split
from benchmarks import rivals
from benchmarks.common import (
    evaluate,
    load_data,
    percent,
    print_machine,
    print_row,
    robust,
    seconds,
    trained,
)

app = cyclopts.App()


def validation(data: str) -> tuple[Split, Split]:
    whole = load_data(data).train
    kept, held = whole.hold_out(1500 / len(whole), seed=1)
    return whole[kept], whole[held]


@app.command
def table(
    data: str,
    *models: str,
    attack: tuple[str, ...] = ("l2:0.5", "linf:8/255"),
    limit: int = 1000,
    images: int | None = None,
    updates: int | None = None,
    radius: float | None = None,
) -> None:
    """Methods, and rivals from `benchmarks.rivals`. `radius` is the one to train for.

    Accuracy is on `images` test images (by default all), and `limit` of them are attacked.
    """
    print_machine()
    train, test, _ = load_data(data)
    columns = "training (s)", "accuracy (%)", "ms per image", "proved, L2 0.25", "attacked"
    print_row("model", *columns, *attack, header=True)
    for name in models or (*CONFIGS, "cnn", "adversarial-cnn"):
        if name in rivals.NAMES:
            model, taken = rivals.load(name, data), None
        else:
            aim = {"radius" if name == "atlas" else "attack_radius": radius} if radius else {}
            model, taken = trained(train, config_type(name)(updates=updates, **aim))
        clean, proved = evaluate(model, test, limit=images), ""
        if name == "atlas":
            right = clean.predictions == clean.labels
            proved = f"{100 * (right & (model.certify(clean.images) > 0.25)).mean():.1f}"
        print_row(
            name + f", radius {radius}" * bool(radius),
            "" if taken is None else f"{taken:.0f}",
            percent(clean.accuracy, clean.interval),
            f"{1000 / clean.images_per_second:.2g}",
            proved,
            limit,
            *(robust(model, test, threat, limit) for threat in attack),
        )


@app.command
def designs(*data: str, updates: int = 400) -> None:
    """Short generative runs and untrained atlases, judged on held-out training images."""
    print_machine()
    brief = {"updates": updates, "discriminative": False, "bank": 300}
    variants = {
        "eabs: pixels": EABS(likelihood="pixels", **brief),
        "eabs: gain": EABS(likelihood="gain", warp=0, **brief),
        "eabs: photo": EABS(likelihood="photo", warp=0, **brief),
        "eabs: photo and warp": EABS(likelihood="photo", **brief),
    } | {
        f"atlas: {name}": Atlas(likelihood=name, updates=0) for name in ("pixels", "gain", "photo")
    }
    splits = [validation(name) for name in data]
    print_row("design", *(Path(name).stem for name in data), header=True)
    for name, config in variants.items():
        results = (evaluate(trained(train, config)[0], held) for train, held in splits)
        print_row(name, *(percent(result.accuracy, result.interval) for result in results))


@app.command
def coverage(data: str, updates: int = 400, images: int = 300) -> None:
    """Thesis 4.1's worry. A search misses if a far larger one ends over one nat lower."""
    print_machine()
    train, held = validation(data)
    held = held[torch.randperm(len(held), generator=torch.Generator().manual_seed(0))[:images]]
    own = np.arange(len(held)), np.searchsorted(np.unique(train.labels), held.labels)
    banks = (10, 100, 1000)
    print_row("latent size", *(f"bank {n:,}" for n in banks), "1,000 and the encoder", header=True)
    for size in (8, 15, 32):
        config = EABS(
            likelihood="photo", updates=updates, discriminative=False, bank=300, latent_size=size
        )
        model = trained(train, config)[0].with_search(shortlist="all")
        searches = [{"bank": n, "encoder": False} for n in banks] + [{"bank": banks[-1]}]
        results = [model.with_search(**search).classify(held.images) for search in searches]
        largest = model.with_search(bank=5000, steps=20).classify(held.images)
        lowest = np.min([result.energies[own] for result in (largest, *results)], axis=0)
        missed = [(r.energies[own] > lowest + model.config.prior_weight).mean() for r in results]
        right = [(result.labels == held.labels).mean() for result in results]
        print_row(
            size, *(f"{100 * a:.1f}, {m:.0%} missed" for a, m in zip(right, missed, strict=True))
        )


@app.command
def engineer(data: str, *methods: str, classes: int = 30, each: int = 30) -> None:
    """A few pictures of some classes, in folders. The other classes should be rejected."""
    print_machine()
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
    print(f"{len(train)} to train on; {len(inside):,} known and {len(outside):,} other test images")
    columns = "training (s)", "accuracy (%)", "known rejected (%)", "others rejected (%)"
    print_row("model", *columns, "others, at 5% of known", header=True)
    for name in methods or ("atlas", "eabs", "cnn"):
        if name == "cnn":
            networks: list[torch.nn.Module] = []
            taken = seconds(lambda: networks.append(rivals.train(train, minutes=0.7)))  # noqa: B023
            model, rejected = networks[0], ["", ""]
            doubts = [
                -model(some.images / 255).softmax(1).amax(1).numpy() for some in (inside, outside)
            ]
        else:
            model, taken = trained(train, config_type(name)())
            results: list[anasyn.Classification] = [
                model.classify(s.images) for s in (inside, outside)
            ]
            rejected = [f"{100 * result.rejected.mean():.1f}" for result in results]
            doubts = [result.energies.min(axis=1) for result in results]
        clean, strict = evaluate(model, inside), (doubts[1] > np.quantile(doubts[0], 0.95)).mean()
        print_row(
            name,
            f"{taken:.0f}",
            percent(clean.accuracy, clean.interval),
            *rejected,
            f"{100 * strict:.1f}",
        )


if __name__ == "__main__":
    app()
