"""What each of E-ABS's changes to training buys: short runs with one switched off at a time."""

import time

import cyclopts

import anasyn
from benchmarks.common import BRIEF, percent, print_machine, print_row

VARIANTS = {
    "attack-radius": {"attack_radius": 1.6},
    "default": {},
    "no-discriminative": {"discriminative": False},
    # These three start from the last, which leaves out the slowest part of training.
    "no-discriminator": {"discriminative": False, "discriminator": False},
    "no-kl": {"discriminative": False, "kl": False},
    "no-shared-encoder": {"discriminative": False, "shared_encoder": False},
}


def main(*variants: str, updates: int = 1000, limit: int = 300) -> None:
    print_machine()
    train, test, _ = anasyn.load_data("mnist")
    print_row("variant", "training (s)", "accuracy (%)", "L2 1.5, brief attack (%)", header=True)
    for name in variants or VARIANTS:
        started = time.perf_counter()
        model = anasyn.fit(
            train.images,
            train.labels,
            anasyn.EABS(updates=updates, shortlist="all", **VARIANTS[name]),
        )
        taken = time.perf_counter() - started
        clean = anasyn.evaluate(model, test.images, test.labels, limit=5000)
        (attack,) = anasyn.evaluate(
            model, test.images, test.labels, ["l2:1.5"], preset=BRIEF, limit=limit
        ).attacks
        print_row(
            name,
            f"{taken:.0f}",
            percent(clean.accuracy, clean.interval, 2),
            percent(attack.robust_accuracy, attack.interval),
        )


if __name__ == "__main__":
    cyclopts.run(main)
