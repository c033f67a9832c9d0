"""From a blueprint to its pipeline: the one place that knows which parts each method has."""

from collections.abc import Mapping

import torch
from torch import Tensor

from anasyn.decisions.base import Decision
from anasyn.decisions.code import CodeDecision
from anasyn.decisions.flat import FlatDecision
from anasyn.decisions.latent import LatentDecision
from anasyn.decisions.tree import TreeDecision
from anasyn.errors import AnasynError
from anasyn.pipelines.atlas import SubspaceAtlas, TrainedLensAtlas
from anasyn.pipelines.base import Pipeline
from anasyn.pipelines.searching import SearchingPipeline
from anasyn.specs import Blueprint

DECISIONS: dict[str, type[Decision]] = {
    "abs": FlatDecision,
    "eabs": FlatDecision,
    "tree": TreeDecision,
    "code": CodeDecision,
    "latent": LatentDecision,
}


def searching_pipeline(blueprint: Blueprint, seed: int = 0) -> SearchingPipeline:
    with torch.device("cpu"):  # a decision's tables need values, even beside weights with none
        decision = DECISIONS[blueprint.config.name](blueprint)
    return SearchingPipeline(decision, blueprint, seed)


def build(blueprint: Blueprint) -> Pipeline:
    if blueprint.config.name in DECISIONS:
        return searching_pipeline(blueprint)
    is_fixed = vars(blueprint.config)["lens"] == "subspace"
    return SubspaceAtlas(blueprint) if is_fixed else TrainedLensAtlas(blueprint)


def frozen_pipeline(
    blueprint: Blueprint, weights: Mapping[str, Tensor], device: torch.device
) -> Pipeline:
    """Ready to use. The weights' shapes are checked before the blueprint's sizes are believed."""
    with torch.device("meta"):
        expected = {(name, tensor.shape) for name, tensor in build(blueprint).state_dict().items()}
    if odd := expected ^ {(name, tensor.shape) for name, tensor in weights.items()}:
        raise AnasynError(f"it is damaged: its header does not fit its weights ({min(odd)[0]}).")
    pipeline = build(blueprint)
    pipeline.load_state_dict(weights)
    pipeline.eval().requires_grad_(False).to(device).prepare()
    return pipeline
