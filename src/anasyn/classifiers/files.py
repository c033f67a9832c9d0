"""A model's file, which docs/model-format.md describes. Nothing in it is trusted."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from anasyn.classifiers.migration import migrated
from anasyn.configs import config_type
from anasyn.data.copies import FINGERPRINT_BYTES
from anasyn.data.images import MAX_SIDE, Shape, check_bytes
from anasyn.data.labels import MAX_CLASSES
from anasyn.data.pictures import PREPARATION
from anasyn.errors import AnasynError
from anasyn.files import encode_tensors
from anasyn.specs import Blueprint, describe_invalid

FORMAT = 3
NOVELTY = "novelty."
SEEN_FORMS = [(torch.uint8, (FINGERPRINT_BYTES,)), (torch.int64, ())]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class Milestone(NamedTuple):
    update: int
    loss: float
    """The mean since the one before."""
    accuracy: float | None
    """On held-out images, if it was measured then."""


class TrainingRecord(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    validation_seed: int
    """It chose the held-out images, which a run that continues this one must hold out too."""
    history: list[Milestone]


class _Checked(BaseModel, strict=True, extra="forbid"):
    pass


class _Classes(_Checked):
    dtype: Annotated[str, Field(pattern=r"^[<>|]([biuf][1248]|U\d+)$")]
    values: Annotated[list[Any], Field(min_length=2, max_length=MAX_CLASSES)]


class _Shape(_Checked):
    channels: Literal[1, 3]
    height: Side
    width: Side


class _Calibration(_Checked):
    temperature: Annotated[float, Field(gt=1e-9, lt=1e9)]
    threshold: Annotated[float, Field(gt=-1e30)]


class _Header(_Checked):
    format: Literal[1, 2, 3]
    method: str
    config: dict[str, Any]
    constants: dict[str, Any]
    classes: _Classes
    shape: _Shape
    preparation: dict[str, str]
    calibration: _Calibration
    held_out_by_position: bool
    training: TrainingRecord | None = None


@dataclass(frozen=True)
class SavedModel:
    """All that a model's file holds."""

    blueprint: Blueprint
    weights: Mapping[str, Tensor]
    calibration: Mapping[str, float]
    novelty: Mapping[str, Tensor] = field(default_factory=dict)
    """The tensors of that score. A model of format 1 or 2 has none until it is calibrated."""
    seen: Tensor | None = None
    held_out_by_position: bool = False
    """True for a model of format 1 or 2, whose held-out quarter was drawn in another way."""
    record: TrainingRecord | None = None

    def to_bytes(self) -> bytes:
        config, classes = self.blueprint.config, self.blueprint.classes
        header = {
            "format": FORMAT,
            "method": config.name,
            "config": asdict(config),
            "constants": self.blueprint.constants,
            "classes": {"dtype": classes.dtype.str, "values": classes.tolist()},
            "shape": self.blueprint.shape._asdict(),
            "preparation": PREPARATION,
            "calibration": self.calibration,
            "held_out_by_position": self.held_out_by_position,
            "training": self.record and self.record.model_dump(),
        }
        weights = {**self.weights, **{NOVELTY + k: v for k, v in self.novelty.items()}}
        tensors = {name: _smallest(weight) for name, weight in weights.items()}
        seen = {} if self.seen is None else {"seen": self.seen}
        return encode_tensors("model", header, tensors | seen)

    @classmethod
    def checked(cls, document: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """From a file of any format. `frozen_pipeline` goes on to check the weights' shapes."""
        if document["format"] > FORMAT:
            raise AnasynError(
                f"it has the newer model format {document['format']}, and this anasyn reads up to "
                f"{FORMAT}. Upgrade anasyn."
            )
        kind = config_type(document["method"])
        document, weights = migrated(document, tensors)
        try:
            header = _Header(**document)
        except ValidationError as error:
            raise AnasynError(f"it is damaged: {describe_invalid(error)}") from None
        seen, classes = weights.pop("seen", None), _checked_classes(header.classes)
        _require(header.preparation == PREPARATION, "its preparation is unknown")
        _require(all(map(_is_finite, weights.values())), "some weights are not finite numbers")
        scales = weights.get("decision.scales", torch.ones(1))
        _require(bool((scales > 0).all()), "its classes' scales are not positive")
        seen_fits = seen is None or (seen.dtype, seen.shape[1:]) in SEEN_FORMS
        _require(seen_fits, "its fingerprints have the wrong form")
        config, shape = kind(**header.config), Shape(**dict(header.shape))
        blueprint = Blueprint(config, header.constants, classes, shape)
        names = [name for name in weights if name.startswith(NOVELTY)]
        novelty = {name.removeprefix(NOVELTY): weights.pop(name) for name in names}
        past = seen, header.held_out_by_position, header.training
        return cls(blueprint, weights, dict(header.calibration), novelty, *past)


def _checked_classes(classes: _Classes) -> NDArray[Any]:
    """Text takes its width from the names, so that a header cannot ask for any amount of memory."""
    values, is_text = classes.values, "U" in classes.dtype
    check_bytes(40 * len(values) * max(len(str(name)) for name in values), "its classes take")
    array = np.array(values, str if is_text else classes.dtype)
    distinct = array.tolist() == values and len(set(values)) == len(values)
    _require(distinct, "its classes are not distinct labels of one type")
    return array


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AnasynError(f"it is damaged: {fault}.")


def _is_finite(weight: Tensor) -> bool:
    return weight.is_floating_point() and bool(weight.float().isfinite().all())


def _smallest(weight: Tensor) -> Tensor:
    """Half precision, if that loses nothing."""
    return weight.half() if weight.half().float().equal(weight) else weight
