""" "None of these" under the default settings: new classes, other subjects, and rare classes."""

import cyclopts
import numpy as np
import torch
from PIL import Image

import anasyn
from anasyn.classifiers.calibration import auroc
from anasyn.data.splits import Split, indices_of
from anasyn.rivals.cnn import for_seconds, train_cnn
from benchmarks.common import load_data, trained
from benchmarks.rivals import largest_logits
from benchmarks.tables import Table, percent

app = cyclopts.App()


@app.command
def classes(*names: str, draws: int = 5, updates: int | None = None) -> None:
    """A name such as `hands/8` knows 8 random classes, anew for each draw.

    The CNN trains for as long as the atlas took. For the share caught, half of the known test
    images calibrate the model, with `keep=0.95`.
    """
    columns = "AUROC", "small CNN's largest logit", "caught", "known rejected"
    table = Table("new-classes", "data", *columns)
    for name in names:
        source, _, count = name.partition("/")
        (train, test, _), runs = load_data(source), []
        for seed in range(draws):
            rng = np.random.default_rng(seed)
            known = rng.permutation(np.unique(train.labels))[: int(count)]
            data, inside = (some[indices_of(np.isin(some.labels, known))] for some in (train, test))
            sides = inside.images, test.images[indices_of(~np.isin(test.labels, known))]
            model, taken = trained(data, anasyn.Atlas(updates=updates), seed)
            network = train_cnn(data, for_seconds(taken), seed=seed)
            first, second = (inside[rows] for rows in inside.hold_out(0.5, seed))
            strict = model.calibrate(first.images, first.labels, groups=first.groups)
            runs.append(
                [
                    auroc(*(model.classify(some).novelty for some in sides)),
                    auroc(*(-largest_logits(network, some) for some in sides)),
                    *(strict.classify(some).rejected.mean() for some in (sides[1], second.images)),
                ]
            )
        table.add(
            name,
            *(percent(some.mean(), (some.min(), some.max())) for some in np.transpose(runs)),
            sample=f"{len(test):,} test images, {draws} draws",
            budget=spent(updates),
        )


@app.command
def subjects(*names: str, images: int = 2000, updates: int | None = None) -> None:
    """The share that each set's model rejects of every set's test images, its own included."""
    table, rng = Table("subjects", "model of", *names, "blank", "noise"), np.random.default_rng(0)
    pictures = {}
    for name in names:
        test = load_data(name).test.images
        some = test[rng.permutation(len(test))[:images]].permute(0, 2, 3, 1).squeeze(3)
        pictures[name] = [Image.fromarray(image) for image in some.numpy()]
    for name in names:
        model = trained(load_data(name).train, anasyn.Atlas(updates=updates))[0]
        noise = rng.random((images, *model.shape))
        blank = np.broadcast_to(noise[..., :1, :1], noise.shape).copy()
        shares = [
            model.classify(some).rejected.mean() for some in (*pictures.values(), blank, noise)
        ]
        sample = f"up to {images:,} images of each kind"
        table.add(name, *map(percent, shares), sample=sample, budget=spent(updates))


@app.command
def rare(
    *names: str, few: int = 30, many: int = 1000, draws: int = 5, updates: int | None = None
) -> None:
    """The share of ordinary images rejected, for two random classes of very different sizes."""
    table = Table("rare-class", "data", f"class of {few:,}", f"class of {many:,}")
    for name in names:
        (train, test, _), runs = load_data(name), []
        for seed in range(draws):
            rng = np.random.default_rng(seed)
            pair = rng.permutation(np.unique(train.labels))[:2]
            members = (rng.permutation(np.flatnonzero(train.labels == label)) for label in pair)
            rows = np.concatenate([some[:n] for some, n in zip(members, (few, many), strict=True)])
            model = trained(train[torch.from_numpy(rows)], anasyn.Atlas(updates=updates), seed)[0]
            runs.append([model.classify(of_class(test, label)).rejected.mean() for label in pair])
        table.add(
            name,
            *(percent(some.mean(), (some.min(), some.max())) for some in np.transpose(runs)),
            sample=f"each class's test images, {draws} draws",
            budget=spent(updates),
        )


def of_class(data: Split, label: object) -> torch.Tensor:
    return data.images[indices_of(data.labels == label)]


def spent(updates: int | None) -> str:
    return f"{updates} updates" if updates else "the defaults"


if __name__ == "__main__":
    app()
