"""`anasyn.load`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anasyn.api.devices import Device, choose_device
from anasyn.api.methods import METHODS
from anasyn.classifiers.base import FORMAT_VERSION, SEEN, Classifier
from anasyn.classifiers.calibration import Calibration
from anasyn.configs import config_type
from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.files import PathLike, read_tensors
from anasyn.guard import reads

SHIPPED = {
    path.stem: path for path in sorted(Path(__file__).parents[1].glob("models/*.safetensors"))
}


def load(source: PathLike, *, device: Device = "cpu") -> Classifier:
    """Open a model file, or a shipped model such as `mnist-eabs`. Nothing is unpickled."""
    target = choose_device(device)
    path = Path(source)
    if not path.is_file():
        if str(source) not in SHIPPED:
            raise AnasynError(
                f"There is no model file {source}, and the shipped models are {', '.join(SHIPPED)}."
            )
        path = SHIPPED[str(source)]
    with torch.inference_mode(False):
        header, weights = read_tensors(reads(path), "model")
        try:
            return _rebuild(header, weights).to(target)
        except AnasynError as error:
            raise AnasynError(f"{path}: {error}") from error
        except (AssertionError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise AnasynError(f"{path} is damaged: its header does not fit its weights.") from error


def _rebuild(header: dict[str, Any], weights: dict[str, Tensor]) -> Classifier:
    if header["format"] > FORMAT_VERSION:
        raise AnasynError(
            f"it has the newer model format {header['format']}, and this anasyn reads up to "
            f"{FORMAT_VERSION}. Upgrade anasyn."
        )
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise AnasynError("it is damaged: some weights are NaN or infinite.")
    config = config_type(header["method"])(**header["config"])
    classes = np.array(header["classes"]["values"], dtype=header["classes"]["dtype"])
    classifier = METHODS[type(config)].classifier
    seen = weights.pop(SEEN, None)
    model = classifier.from_weights(config, classes, Shape(**header["shape"]), weights)
    calibration = header["calibration"]
    scales = calibration["scales"] and tuple(calibration["scales"])
    model.calibration = Calibration(**calibration | {"scales": scales})
    model.seen, model.held_out_by_position = seen, header.get("held_out_by_position", True)
    return model
