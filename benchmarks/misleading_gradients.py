"""The checks for false robustness, tried on a real network whose gradients mislead L2 attacks."""

import cyclopts
import torch

from benchmarks.common import attacked, data_path, evaluate, load_data
from benchmarks.rivals import plain_pgd, trades
from benchmarks.tables import Table, percent


def main(*presets: str, limit: int = 1000, radius: float = 1.5) -> None:
    """Attack the TRADES authors' MNIST network, whose arrays are in trades-mnist-weights.npz."""
    test, network = load_data("mnist").test, trades(data_path("trades-mnist-weights"))
    sample = evaluate(network, test, limit=limit)
    images, labels = torch.tensor(sample.images) / 255, torch.tensor(sample.labels).long()
    standing = network(plain_pgd(network, images, labels, radius, steps=40)).argmax(1) == labels
    table = Table("misleading-gradients", "attack", "robust accuracy", "flagged")
    about = {"sample": f"{limit:,} test images", "budget": "the authors' weights"}
    table.add("plain PGD, 40 steps", percent(standing.float().mean()), "", **about)
    for preset in presets or ("quick", "thorough"):
        robust, _, flagged = attacked(network, test, f"l2:{radius}", limit, preset=preset)
        table.add(preset, robust, flagged, **about)


if __name__ == "__main__":
    cyclopts.run(main)
