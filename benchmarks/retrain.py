"""Retrain the shipped models in place: all of them, or those named."""

from pathlib import Path

import cyclopts

import anasyn
from anasyn import ABS, EABS, Atlas, Code, Latent, Tree
from benchmarks.common import RUNS, budget, load_data, seconds
from benchmarks.tables import Table

RECIPES = {
    "mnist-abs": ABS(),
    "mnist-abs-binary": ABS(binary=True, discriminative=True, attack_radius=0.3, updates=5000),
    "mnist-eabs": EABS(attack_radius=1.6),
    "mnist-tree": Tree(updates=6000),
    "mnist-code": Code(updates=6000),
    "mnist-latent": Latent(updates=6000),
    "mnist-atlas": Atlas(lens="subspace", charts=20, rank=36, updates=6000, learning_rate=0.002),
}


def main(*names: str, out: Path = Path("src/anasyn/models")) -> None:
    """If it is stopped, the same command continues the model that it had reached."""
    RUNS.mkdir(exist_ok=True)
    train = load_data("mnist").train
    table = Table("shipped", "model", "settings", "minutes")
    for name in names or RECIPES:

        def retrain(name: str = name) -> None:
            checkpoint = RUNS / f"{name}.checkpoint"
            model = anasyn.fit(train.images, train.labels, RECIPES[name], checkpoint=checkpoint)
            model.seen = None  # the shipped models share one file of fingerprints
            model.save(out / f"{name}.safetensors")
            checkpoint.unlink(missing_ok=True)

        minutes, recipe = round(seconds(retrain) / 60), RECIPES[name]
        changes = [f"{k}={v}" for k, v in vars(recipe).items() if v != getattr(type(recipe)(), k)]
        settings, model = (
            f"`{type(recipe).__name__}({', '.join(changes)})`",
            out / f"{name}.safetensors",
        )
        sample = f"{len(train):,} training images"
        table.add(f"`{name}`", settings, minutes, sample=sample, budget=budget(anasyn.load(model)))


if __name__ == "__main__":
    cyclopts.run(main)
