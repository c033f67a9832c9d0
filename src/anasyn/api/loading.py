"""`anasyn.load`."""

from dataclasses import replace
from pathlib import Path

import torch

from anasyn.api.devices import Device, choose_device
from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.files import SavedModel
from anasyn.errors import AnasynError, first_line
from anasyn.files import PathLike, read_tensors
from anasyn.guard import reads

FOLDER = Path(__file__).parents[1] / "models"
SHIPPED = {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}
SHIPPED_SEEN = FOLDER / "mnist.fingerprints"
"""The shipped models were all trained on MNIST's training split, and share its fingerprints."""
DAMAGE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def load(source: PathLike, *, device: Device = "cpu") -> Classifier:
    """Open a model file, or a shipped model such as `mnist-eabs`. Nothing is unpickled."""
    target, shipped = choose_device(device), not Path(source).is_file()
    if shipped and str(source) not in SHIPPED:
        raise AnasynError(
            f"There is no model file {source}, and the shipped models are {', '.join(SHIPPED)}."
        )
    path = SHIPPED[str(source)] if shipped else Path(source)
    contents = read_tensors(reads(path), "model")
    try:
        saved = SavedModel.checked(*contents)
        if shipped:
            saved = replace(saved, seen=read_tensors(SHIPPED_SEEN, "fingerprints")[1]["seen"])
        model = Classifier(saved, torch.device("cpu"))
    except AnasynError as error:
        raise AnasynError(f"{path}: {error}") from error
    except DAMAGE as error:
        raise AnasynError(f"{path} is damaged: its header does not describe a model.") from error
    try:
        return model if target.type == "cpu" else model.to(target)
    except (RuntimeError, TypeError) as error:  # too little memory, or on MPS no float64
        raise AnasynError(
            f"{path} cannot run on {target} ({first_line(error)}). Try cpu."
        ) from error
