"""The checks for false robustness, tried on a real network whose gradients mislead L2 attacks."""

from pathlib import Path

import cyclopts
import torch

import anasyn
from benchmarks.common import print_machine, print_row
from benchmarks.rivals import plain_pgd, trades


def main(weights: Path, *presets: str, limit: int = 50, radius: float = 1.5) -> None:
    """Attack the TRADES authors' MNIST network, whose arrays are in the npz file WEIGHTS."""
    print_machine()
    test, network = anasyn.load_data("mnist").test, trades(weights)
    sample = anasyn.evaluate(network, test.images, test.labels, limit=limit)
    images, labels = torch.tensor(sample.images) / 255, torch.tensor(sample.labels).long()
    standing = network(plain_pgd(network, images, labels, radius, steps=40)).argmax(1) == labels
    print_row("attack", "robust (%)", "median distance", "broken by", "flagged", header=True)
    print_row("plain PGD, 40 steps", f"{100 * standing.float().mean():.1f}", "", "", "")
    for preset in presets or ("quick", "thorough"):
        (result,) = anasyn.evaluate(
            network, images, labels, [f"l2:{radius}"], preset=preset
        ).attacks
        print_row(
            preset,
            f"{100 * result.robust_accuracy:.1f}",
            f"{result.median_distance:.3g}",
            ", ".join(f"{name} {count}" for name, count in result.summary()["broken_by"].items()),
            ", ".join(f"{c.name} {c.count}" for c in result.checks if c.flagged),
        )


if __name__ == "__main__":
    cyclopts.run(main)
