"""The time for one image against K (thesis 2.3). Training changes no time, so there is none."""

from statistics import median

import cyclopts
import numpy as np
import torch

from anasyn import EABS, Code, Tree
from anasyn.classifiers.code import CodeClassifier
from anasyn.classifiers.flat import FlatClassifier
from anasyn.classifiers.tree import TreeClassifier
from anasyn.data.images import Shape
from anasyn.grouping.codes import fewest_bits
from anasyn.grouping.trees import grow, halves
from benchmarks.common import print_machine, print_row, seconds


def main(device: str = "cpu", *, compiled: bool = False, half: bool = False) -> None:
    print_machine(device)
    counts, shape = (10, 100, 1000), Shape(1, 28, 28)
    shared = {"latent_size": 10, "width": 32, "prior_weight": 1, "bank": 16}
    shared |= {"compiled": compiled, "half": half}
    image = torch.rand(1, *shape, device=device)
    print_row("ms for one image", *(f"K = {count:,}" for count in counts), header=True)
    rows: dict[str, list[str]] = {}
    for count in counts:
        words = [f"{number:0{fewest_bits(count)}b}" for number in range(count)]
        tree = grow(range(count), halves)
        for name, kind, config in (
            ("flat", FlatClassifier, EABS(shortlist="all", **shared)),
            ("tree", TreeClassifier, Tree(splits=tree, shallow_latent_size=16, **shared)),
            ("code", CodeClassifier, Code(codebook=words, **shared)),
        ):
            classes = np.arange(count)
            model = kind(config, classes, kind.untrained(config, classes, shape, 0).to(device))
            taken = median(seconds(lambda m=model: m.predict(image)) for _ in range(11))
            rows.setdefault(name, []).append(f"{1000 * taken:.3g}")
    for name, cells in rows.items():
        print_row(name, *cells)


if __name__ == "__main__":
    cyclopts.run(main)
