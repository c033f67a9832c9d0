"""The time for one image against K (thesis 2.3). Training changes no time, so there is none."""

from statistics import median

import cyclopts
import numpy as np
import torch

from anasyn import EABS, Code, Tree
from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.files import SavedModel
from anasyn.data.images import Shape
from anasyn.grouping.codes import fewest_bits
from anasyn.grouping.trees import grow, halves
from anasyn.pipelines.assembly import searching_pipeline
from anasyn.specs import Blueprint
from benchmarks.common import seconds
from benchmarks.tables import Table

SETTINGS = {"latent_size": 10, "width": 32, "prior_weight": 1, "bank": 16}
SETTINGS |= {"likelihood": "pixels", "warp": 0}
LAYOUT = {"patch": 4, "feature_bias_rate": 1.0, "encoder_width": 256, "shared_head": False}


def main(
    *counts: int, device: str = "cpu", compiled: bool = False, half: bool = False, calls: int = 11
) -> None:
    counts, shape = counts or (10, 100, 1000), Shape(1, 28, 28)
    shared, image = SETTINGS | {"compiled": compiled, "half": half}, torch.rand(1, *shape)
    table = Table(f"latency-{device}", "ms for one image", *(f"K = {k:,}" for k in counts))
    for name, configure in {
        "flat": lambda k: EABS(shortlist="all", **shared),
        "tree": lambda k: Tree(splits=grow(range(k), halves), shallow_latent_size=16, **shared),
        "code": lambda k: Code(codebook=[f"{n:0{fewest_bits(k)}b}" for n in range(k)], **shared),
    }.items():
        times = []
        for count in counts:
            many = count > 100 and name != "code"
            constants = LAYOUT | {"shared_features": many, "shared_discriminator": True}
            blueprint = Blueprint(configure(count), constants, np.arange(count), shape)
            saved = SavedModel(blueprint, searching_pipeline(blueprint).state_dict(), {})
            model = Classifier(saved, torch.device(device))
            times.append(
                1000 * median(seconds(lambda m=model: m.predict(image)) for _ in range(calls))
            )
        table.add(name, *times, sample=f"the median of {calls} calls", budget="no training")


if __name__ == "__main__":
    cyclopts.run(main)
