"""Colour photographs: the likelihoods, and how well a search covers the latent space."""

import math

import cyclopts
import numpy as np
import torch

from anasyn import EABS, Atlas
from anasyn.data.splits import Split
from benchmarks.common import (
    accuracy,
    budget,
    evaluate,
    load_data,
    trained,
)
from benchmarks.tables import Table, percent

app = cyclopts.App()


def validation(data: str) -> tuple[Split, Split]:
    whole = load_data(data).train
    kept, held = whole.hold_out(min(0.2, 1500 / len(whole)), seed=1)
    return whole[kept], whole[held]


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
    data: str = "svhn-resplit", updates: int = 400, images: int = 1000, bank: int = 1000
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


if __name__ == "__main__":
    app()
