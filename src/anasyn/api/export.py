"""An atlas as an ONNX file, which needs no torch to run."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anasyn.classifiers.atlas import AtlasClassifier
from anasyn.classifiers.base import Classifier
from anasyn.data.pictures import RESAMPLING
from anasyn.errors import AnasynError, require
from anasyn.files import PathLike, write_atomically
from anasyn.tensors import dot

# In float64, as the charts for which radii are proved. A chart's energy is
# |x|^2 - 2 m.x + (|m|^2 + b) - |U x - U m|^2, and `scores` leaves out the |x|^2.
GRAPH = """
<ir_version: 8, opset_import: ["": 18]>
atlas (float[N, {channels}, {height}, {width}] images)
=> ({label_type}[N] labels, float[N, {classes}] probabilities, bool[N] rejected,
    float[N, {classes}] energies) {{
    flat = Flatten(images)
    precise = Cast<to = 11>(flat)
    centred = Sub(precise, mean)
    points = MatMul(centred, basis)
    along = Gemm(points, frames, framed_centres)
    by_chart = Reshape(along, chart_shape)
    drawn = ReduceSumSquare<keepdims = 0>(by_chart, third_axis)
    linear = Gemm(points, centres, constants)
    charts = Sub(linear, drawn)
    by_class = Reshape(charts, class_shape)
    scores = ReduceMin<keepdims = 0>(by_class, third_axis)
    {completion}
    energies = Cast<to = 1>(completed)
    winners = ArgMin<axis = 1, keepdims = 0>(energies)
    labels = Gather(classes, winners)
    best = ReduceMin<keepdims = 0>(completed, second_axis)
    rejected = Greater(best, threshold)

    lowest = ReduceMin(completed, second_axis)
    origin = Min(lowest, threshold)
    gaps = Sub(origin, completed)
    logits = Div(gaps, temperature)
    floor_gap = Sub(origin, threshold)
    floor_logit = Div(floor_gap, temperature)
    likelihoods = Exp(logits)
    floor = Exp(floor_logit)
    floored = Add(likelihoods, floor)
    total = ReduceSum(floored, second_axis)
    shares = Div(floored, total)
    probabilities = Cast<to = 1>(shares)
}}
"""
PLAIN = """
    length = ReduceSumSquare(centred, second_axis)
    completed = Add(scores, length)
"""
FREE_GAIN = """
    length = ReduceSumSquare(points, second_axis)
    contrast = Add(length, least_contrast)
    residual = Add(scores, contrast)
    relative = Div(residual, contrast)
    completed = Mul(relative, standard_contrast)
"""
LABEL_TYPES = {"U": ("string", object), "b": ("bool", bool), "f": ("double", np.float64)}


def export(model: Classifier, path: PathLike) -> None:
    """Write an atlas to ONNX, with its probabilities, rejection, class names and preparation."""
    if not isinstance(model, AtlasClassifier):
        raise AnasynError(f"Only an atlas can be exported. {model.way_to_atlas}")
    require("onnx", "onnx")
    import onnx

    if any(re.search("[\ud800-\udfff]", str(name)) for name in model.classes):
        raise AnasynError("ONNX needs class names in UTF-8. Rename their folders, and train again.")
    label_type, dtype = LABEL_TYPES.get(model.classes.dtype.kind, ("int64", np.int64))
    text = GRAPH.format(
        **model.shape._asdict(),
        classes=len(model.classes),
        label_type=label_type,
        completion=FREE_GAIN if model.free_gain else PLAIN,
    )
    exported = onnx.parser.parse_model(text)
    for name, value in (_constants(model) | {"classes": model.classes.astype(dtype)}).items():
        array = value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        exported.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    channels, height, width = model.shape
    preparation = {"mode": "L" if channels == 1 else "RGB", "size": [width, height]}
    properties = {
        "classes": model.classes.tolist(),
        "preparation": preparation | {"resample": RESAMPLING.name},
    }
    onnx.helper.set_model_props(exported, {k: json.dumps(v) for k, v in properties.items()})
    onnx.checker.check_model(exported)
    write_atomically(Path(path), exported.SerializeToString())


def _constants(model: AtlasClassifier) -> dict[str, Any]:
    mean, basis, solved = model.exact
    charts, rank, _ = solved.frames.shape
    constants = {
        "mean": mean,
        "basis": basis,
        "frames": solved.affine[:, :-1].T,
        "framed_centres": solved.affine[:, -1],
        "centres": -2 * solved.centres.T,
        "constants": dot(solved.centres, solved.centres) + solved.offsets,
        "chart_shape": np.array([-1, charts, rank], np.int64),
        "class_shape": np.array([-1, len(model.classes), model.charts.each], np.int64),
        "second_axis": np.array([1], np.int64),
        "third_axis": np.array([2], np.int64),
        "temperature": float(model.calibration.temperature),
        "threshold": float(model.calibration.threshold),
    }
    if model.free_gain:
        constants["least_contrast"], constants["standard_contrast"] = model.contrasts
    return constants
