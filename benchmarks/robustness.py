"""Our models and their rivals under the same attacks, on the same random MNIST test images."""

from typing import Literal

import cyclopts

import anasyn
from benchmarks import rivals
from benchmarks.common import AS_SHIPPED, RUNS, attacked, evaluate, load_data
from benchmarks.tables import Table, percent


def main(
    *models: str,
    attack: tuple[str, ...] = ("l2:1.5",),
    limit: int = 1000,
    preset: str = "quick",
    shortlist: Literal["all"] | None = None,
    minutes: float = 1,
) -> None:
    """`minutes` is the training time of a CNN. Each attack leaves its examples in runs/."""
    train, test, _ = load_data("mnist")
    columns = "clean", "robust", "proved", "flagged"
    table = Table("mnist-attacked", "model", "threat", "images", *columns, keys=3)
    for name in models:
        is_rival, label = name in rivals.NAMES, f"`{name}`"
        module = rivals.load(name, train, minutes) if is_rival else anasyn.load(name)
        if shortlist and not is_rival:
            module, label = module.with_search(shortlist=shortlist), f"{label}, all"
        clean = percent(evaluate(module, test, limit=limit).accuracy)
        spent = (
            f"{minutes:g} minutes" if "cnn" in name else "no training" if is_rival else AS_SHIPPED
        )
        for threat in attack:
            out = RUNS / f"{name}-{anasyn.Threat.parse(threat).file_stem}-{limit}-{preset}"
            cells = attacked(module, test, threat, limit, preset=preset, out=out)
            sample = f"random test images, the {preset} preset"
            table.add(label, threat, limit, clean, *cells, sample=sample, budget=spent)


if __name__ == "__main__":
    cyclopts.run(main)
