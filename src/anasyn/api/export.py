"""An atlas as an ONNX file, which needs no torch to run."""

import copy
import json
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anasyn.classifiers.classifier import Classifier
from anasyn.data.pictures import RESAMPLING
from anasyn.errors import AnasynError, require
from anasyn.files import PathLike, write_atomically
from anasyn.tensors import repeatable

OUTPUTS = ["class_ids", "probabilities", "rejected", "energies", "novelty", "radii"]
LABEL_TYPES = {"U": object, "b": bool, "f": np.float64}


class _Outputs(nn.Module):
    def __init__(self, atlas: nn.Module, rejector: nn.Module) -> None:
        super().__init__()
        self.atlas, self.rejector = atlas, rejector

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        energies, radii = self.atlas(images.flatten(1))
        *verdict, novelty = self.rejector(energies, images.flatten(1))
        return *verdict, energies, novelty, radii


def export(model: Classifier, path: PathLike) -> None:
    """Write an atlas to ONNX, with its probabilities, novelty, radii, classes and preparation."""
    model = model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
    if (atlas := model.pipeline.exportable()) is None:
        raise AnasynError(f"Only an atlas can be exported. {model.way_to_atlas}")
    if any(re.search("[\ud800-\udfff]", str(name)) for name in model.classes):
        raise AnasynError("ONNX needs class names in UTF-8. Rename their folders, and train again.")
    require("onnx", "onnx", "onnxscript")
    import onnx

    exported = _traced(_Outputs(atlas, model.rejector).eval(), model)
    # torch has no tensors of text, so the labels are looked up by a node of our own.
    classes = model.classes.astype(LABEL_TYPES.get(model.classes.dtype.kind, np.int64))
    graph = exported.graph
    graph.initializer.append(onnx.numpy_helper.from_array(classes, "classes"))
    graph.node.append(onnx.helper.make_node("Gather", ["classes", "class_ids"], ["labels"]))
    graph.output[0].name = "labels"
    graph.output[0].type.tensor_type.elem_type = graph.initializer[-1].data_type
    for node in graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    graph.ClearField("value_info")  # a runtime infers the shapes again

    channels, height, width = model.shape
    preparation = {"mode": "L" if channels == 1 else "RGB", "size": [width, height]}
    properties = {
        "classes": model.classes.tolist(),
        "preparation": preparation | {"resample": RESAMPLING.name},
    }
    onnx.helper.set_model_props(exported, {k: json.dumps(v) for k, v in properties.items()})
    onnx.checker.check_model(exported)
    write_atomically(Path(path), exported.SerializeToString())


def _traced(outputs: nn.Module, model: Classifier) -> Any:
    logger = logging.getLogger("torch.onnx")  # it reports each optional package that it lacks
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), repeatable(model.device):
            program = torch.onnx.export(
                outputs,
                (torch.zeros(2, *model.shape),),
                input_names=["images"],
                output_names=OUTPUTS,
                dynamic_shapes=({0: "N"},),
                opset_version=18,
                optimize=False,  # it drops terms near 0 and factors near 1, on which the radii rest
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program
    return program.model_proto
