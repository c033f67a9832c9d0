"""The share of all MNIST test images that an atlas proves, at several radii in L2."""

import cyclopts
import numpy as np

import anasyn
from benchmarks.common import AS_SHIPPED, load_data, proved_radii
from benchmarks.tables import Table, percent

RADII = (0.5, 1.0, 1.5, 1.58)


def main(model: str = "mnist-atlas") -> None:
    test = load_data("mnist").test
    radii = proved_radii(anasyn.load(model), test)
    table = Table("proofs", "model", *(f"proved at {r}" for r in RADII), "median radius")
    shares = (percent((radii > radius).mean(), digits=2) for radius in RADII)
    sample = f"{len(test):,} test images"
    table.add(f"`{model}`", *shares, float(np.median(radii)), sample=sample, budget=AS_SHIPPED)


if __name__ == "__main__":
    cyclopts.run(main)
