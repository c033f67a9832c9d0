"""The time to choose a greedy tree for many classes, given their latents."""

import cyclopts
import torch

from anasyn import Tree
from anasyn.grouping.splits import greedy_tree
from anasyn.training.embedding import embed
from anasyn.training.run import Run
from benchmarks.common import load_data, seconds
from benchmarks.tables import Table


def main(data: str = "omniglot", updates: int = 300) -> None:
    config = Tree(updates=updates)
    run = Run.of(load_data(data).train, config, seed=0, device=torch.device("cpu"))
    embedding = embed(config, run)
    taken = seconds(lambda: greedy_tree(embedding.distances()))
    sample = f"{len(embedding.class_ids):,} latents"
    table = Table("splitting", "classes", "seconds for the greedy tree")
    table.add(len(run.classes), taken, sample=sample, budget=f"{updates:,} updates")


if __name__ == "__main__":
    cyclopts.run(main)
