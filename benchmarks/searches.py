"""One model under other searches, each compared with a ten times larger, encoder-free search."""

import cyclopts
import torch

import anasyn
from anasyn.seeds import stream
from benchmarks.common import print_machine, print_row, seconds

VARIANTS = (
    {},
    {"shortlist": 3},
    {"shortlist": "all"},
    {"encoder": False},
    {"variances": True},
    {"steps": 2},
    {"descent": "adam", "steps": 12},
)


def main(model: str = "mnist-eabs", images: int = 10_000) -> None:
    print_machine()
    test, default = anasyn.load_data("mnist").test, anasyn.load(model)
    test = test[torch.randperm(len(test), generator=stream(0, "sample"))[:images]]
    config = default.config
    larger = {"bank": 10 * config.bank, "steps": 10 * config.steps, "encoder": False}
    larger |= {"shortlist": "all"}
    print_row("search", "accuracy (%)", "agreement (%)", "searches", "images/s", header=True)
    results = []
    for changes in (larger, *VARIANTS):
        variant = default.with_search(**changes)
        taken = seconds(lambda v=variant: results.append(v.classify(test.images)))
        labels = results[-1].labels
        print_row(
            ", ".join(f"{name}={value}" for name, value in changes.items()) or "default",
            f"{100 * (labels == test.labels).mean():.2f}",
            f"{100 * (labels == results[0].labels).mean():.2f}",
            f"{results[-1].searches.mean():.2f}",
            f"{len(test) / taken:,.0f}",
        )


if __name__ == "__main__":
    cyclopts.run(main)
