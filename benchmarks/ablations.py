"""What each of E-ABS's changes to training buys: short runs with one switched off at a time."""

import cyclopts

import anasyn
from benchmarks.common import BRIEF, accuracy, attacked, budget, evaluate, load_data, trained
from benchmarks.tables import Table

VARIANTS = {
    "`--attack-radius 1.6`": {"attack_radius": 1.6},
    "default": {},
    "`--no-discriminative`": {"discriminative": False},
    "`--no-discriminative --no-discriminator`": {"discriminative": False, "discriminator": False},
    "`--no-discriminative --no-kl`": {"discriminative": False, "kl": False},
    "`--no-discriminative --no-shared-encoder`": {"discriminative": False, "shared_encoder": False},
}


def main(only: str = "", updates: int = 1000, images: int = 5000, limit: int = 1000) -> None:
    train, test, _ = load_data("mnist")
    table = Table("ablations", "flags", "seconds", "accuracy", "L2 1.5, brief attack")
    for name in (name for name in VARIANTS if only in name):
        model, taken = trained(
            train, anasyn.EABS(updates=updates, shortlist="all", **VARIANTS[name])
        )
        clean = accuracy(evaluate(model, test, limit=images), 2)
        robust = attacked(model, test, "l2:1.5", limit, preset=BRIEF)[0]
        sample = f"{images:,} test images, {limit:,} attacked"
        table.add(name, taken, clean, robust, sample=sample, budget=budget(model))


if __name__ == "__main__":
    cyclopts.run(main)
