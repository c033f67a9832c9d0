"""A class tree and the latents behind it, before any classifier is trained."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from anasyn.api.devices import Device, choose_device
from anasyn.configs import Tree
from anasyn.data.splits import Split
from anasyn.grouping.trees import Node, list_nodes, named
from anasyn.tensors import repeatable
from anasyn.training.embedding import Embedding, embed
from anasyn.training.groupings import choose_tree
from anasyn.training.run import Run


@dataclass(frozen=True)
class Splitting:
    classes: NDArray[Any]
    tree: Any
    """Nested labels, as `Tree(splits=...)` takes them."""
    nodes: list[Node]
    distances: list[float]
    """d(C1, C2) at each node."""
    embedding: Embedding


def find_splits(data: Split, config: Tree, *, seed: int, device: Device) -> Splitting:
    """The tree that `fit` would choose for the same data, settings and seed."""
    target = choose_device(device)
    with torch.inference_mode(False), torch.enable_grad(), repeatable(target):
        run = Run.of(data, config, seed=seed, device=target, progress=True)
        given = None if config.splits == "greedy" else choose_tree(config, run)  # it may be refused
        embedding = embed(config, run)
    tree = given or choose_tree(config, run, embedding)
    nodes, table = list_nodes(tree), embedding.distances()
    distances = [table.between(node.sides) for node in nodes]
    return Splitting(run.classes, named(tree, run.classes), nodes, distances, embedding)
