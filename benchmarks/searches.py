"""One model under other searches, each compared with a ten times larger, encoder-free search."""

import cyclopts

import anasyn
from benchmarks.common import print_machine, print_row, seconds

VARIANTS = (
    {},
    {"encoder": False},
    {"variances": True},
    {"steps": 2},
    {"descent": "adam", "steps": 12},
    {"shortlist": 3},
)


def main(model: str = "mnist-eabs") -> None:
    print_machine()
    test, default = anasyn.load_data("mnist").test, anasyn.load(model).with_search(shortlist="all")
    config = default.config
    larger = {"bank": 10 * config.bank, "steps": 10 * config.steps, "encoder": False}
    print_row("search", "accuracy (%)", "agreement (%)", "mean energy", "images/s", header=True)
    results = []
    for changes in (larger, *VARIANTS):
        variant = default.with_search(**changes)
        taken = seconds(lambda v=variant: results.append(v.classify(test.images)))
        labels = results[-1].labels
        print_row(
            ", ".join(f"{name}={value}" for name, value in changes.items()) or "default",
            f"{100 * (labels == test.labels).mean():.2f}",
            f"{100 * (labels == results[0].labels).mean():.2f}",
            f"{results[-1].energies.mean():.2f}",
            f"{len(test) / taken:,.0f}",
        )


if __name__ == "__main__":
    cyclopts.run(main)
