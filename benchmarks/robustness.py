"""Our models and their rivals under the same attacks, on the same random MNIST test images."""

import time
from pathlib import Path
from typing import Literal

import cyclopts

import anasyn
from anasyn.api.loading import SHIPPED
from anasyn.classifiers.flat import FlatClassifier
from benchmarks import rivals
from benchmarks.common import RUNS, percent, print_machine, print_row


def main(
    *models: str,
    attack: tuple[str, ...] = ("l2:1.5", "linf:0.3", "l1:10", "l0:12"),
    limit: int = 1000,
    preset: str = "quick",
    shortlist: Literal["all"] | None = None,
) -> None:
    print_machine()
    test = anasyn.load_data("mnist").test
    shares = ("clean (%)", "robust (%)", "proved (%)")
    print_row("model", "threat", "images", *shares, "median", "flagged", "seconds", header=True)
    for name in models or (*SHIPPED, *rivals.NAMES):
        module = rivals.load(name)
        if shortlist and isinstance(module, FlatClassifier):
            module = module.with_search(shortlist=shortlist)
        for threat in attack:
            started, out = (
                time.perf_counter(),
                RUNS / f"{Path(name).stem}-{threat}-{limit}-{preset}",
            )
            evaluation = anasyn.evaluate(
                module, test.images, test.labels, [threat], preset=preset, limit=limit, out=out
            )
            taken, (result,) = time.perf_counter() - started, evaluation.attacks
            anasyn.plot_evaluation(evaluation, out)
            print_row(
                name,
                threat,
                limit,
                f"{100 * evaluation.accuracy:.1f}",
                percent(result.robust_accuracy, result.interval),
                "" if result.proved_accuracy is None else f"{100 * result.proved_accuracy:.1f}",
                f"{result.median_distance:.3g}",
                ", ".join(check.name for check in result.checks if check.flagged),
                f"{taken:.0f}",
            )


if __name__ == "__main__":
    cyclopts.run(main)
