"""The time to choose a greedy tree for many classes, given their latents."""

import cyclopts
import torch

from anasyn import Tree
from anasyn.grouping.splits import greedy_tree
from anasyn.training.embedding import embed
from anasyn.training.run import Run
from benchmarks.common import load_data, print_machine, seconds


def main(data: str, updates: int = 300) -> None:
    print_machine()
    config = Tree(updates=updates)
    run = Run.of(load_data(data).train, config, seed=0, device=torch.device("cpu"))
    embedding = embed(config, run)
    taken = seconds(lambda: greedy_tree(embedding.distances()))
    print(f"{len(run.classes):,} classes, {len(embedding.targets):,} latents: {taken:.0f} s")


if __name__ == "__main__":
    cyclopts.run(main)
