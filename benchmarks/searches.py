"""One model under other searches, each compared with a ten times larger, encoder-free search."""

import cyclopts

import anasyn
from benchmarks.common import AS_SHIPPED, load_data, seconds
from benchmarks.tables import Table, percent

VARIANTS = (
    {},
    {"encoder": False},
    {"variances": True},
    {"steps": 2},
    {"descent": "adam", "steps": 12},
    {"shortlist": 3},
)


def main(model: str = "mnist-eabs") -> None:
    test, default = load_data("mnist").test, anasyn.load(model).with_search(shortlist="all")
    config = default.config
    larger = {"bank": 10 * config.bank, "steps": 10 * config.steps, "encoder": False}
    table = Table("searches", "search", "accuracy", "agreement", "images/s")
    results = []
    for changes in (larger, *VARIANTS):
        variant = default.with_search(**changes)
        taken = seconds(lambda v=variant: results.append(v.classify(test.images)))
        labels = results[-1].labels
        settings = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        table.add(
            f"`{settings}`" if changes else "all classes",
            percent((labels == test.labels).mean(), digits=2),
            percent((labels == results[0].labels).mean(), digits=2),
            len(test) / taken,
            sample=f"{len(test):,} test images",
            budget=AS_SHIPPED,
        )


if __name__ == "__main__":
    cyclopts.run(main)
