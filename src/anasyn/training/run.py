"""What a trainer is given: the data, split and numbered, and where and how to run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.configs import Config
from anasyn.data.distances import SAMPLE
from anasyn.data.images import MAX_SIDE, Selection, Shape
from anasyn.data.labels import find_classes
from anasyn.data.splits import Split
from anasyn.errors import AnasynError
from anasyn.grouping.groups import Grouping
from anasyn.robustness.threats import Threat
from anasyn.tensors import digest
from anasyn.training.batches import Sampler
from anasyn.training.checkpoints import Checkpoint
from anasyn.training.continuing import UPDATE_SHARE, checked_start, validation_seed
from anasyn.training.monitor import Monitor, Update

VALIDATION_SHARE = 0.1
MAX_VALIDATION_IMAGES = 3000
"""A threshold that rejects 1% then rests on 30 images."""


class Examples(NamedTuple):
    images: Tensor | Selection
    class_ids: Tensor

    def spread_sample(self) -> Tensor:
        """Some images, evenly spaced."""
        return self.images[:: math.ceil(len(self.images) / SAMPLE)]

    def by_class(self) -> Iterator[Tensor]:
        """Some images of each class in turn, evenly spaced."""
        for rows in self.class_ids.argsort(stable=True).split(self.class_ids.bincount().tolist()):
            yield self.images[rows[:: math.ceil(len(rows) / SAMPLE)]]


@dataclass(frozen=True)
class Run:
    data: Split
    """The training and the validation images together."""
    classes: NDArray[Any]
    train: Examples
    validation: Examples
    seed: int
    device: torch.device
    checkpoint: Checkpoint | None = None
    progress: bool = False
    start: Classifier | None = None
    """A model whose decoders give an atlas its first charts."""
    earlier: Classifier | None = None
    """An atlas that this run continues."""
    monitor: Monitor | None = None
    effort: float = 1.0
    """The share of an atlas's default updates that it gets."""
    is_trial: bool = False
    """Whether the model will only be scored, and then thrown away."""

    @classmethod
    def of(
        cls,
        data: Split,
        config: Config,
        *,
        seed: int,
        device: torch.device,
        checkpoint: Path | None = None,
        progress: bool = False,
        start: Classifier | None = None,
        on_update: Callable[[Update], object] | None = None,
    ) -> Self:
        """Hold a validation split out of `data`. With one image a class, it is the data itself."""
        classes, class_ids = find_classes(data.labels)
        if max(data.shape) > MAX_SIDE:
            raise AnasynError(
                f"The images are {data.shape}, and the limit is {MAX_SIDE} pixels a side. "
                "Shrink them (--size): more than 64 seldom helps."
            )
        if attack := vars(config)["attack"]:
            Threat.parse(attack).check_scale(data.shape)
        start, earlier = checked_start(start, config, data)
        share = min(VALIDATION_SHARE, MAX_VALIDATION_IMAGES / len(data))
        kept, held = data.hold_out(share, validation_seed(earlier, seed), progress=progress)
        train, validation = _examples(data, class_ids, kept, held)
        # Another version may choose other sizes for the settings that are left open.
        settings = {"method": config.name, "seed": seed, "anasyn": version("anasyn")}
        settings |= asdict(config)
        saved = Checkpoint(checkpoint, data.digest(), settings) if checkpoint else None
        context = seed, device, saved, progress, start, earlier, Monitor(*validation, on_update)
        return cls(data, classes, train, validation, *context, UPDATE_SHARE if earlier else 1.0)

    def folds(self, count: int) -> list[Self]:
        """Trials that each hold out another part of the data. Too few images make fewer."""
        return [self.on(*split) for split in self.data.folds(count, self.seed)]

    def on(self, kept: Tensor, held: Tensor) -> Self:
        """A trial that trains on these rows of the data, and holds out those."""
        train, validation = _examples(self.data, find_classes(self.data.labels)[1], kept, held)
        return replace(self.as_trial(), train=train, validation=validation)

    def as_trial(self) -> Self:
        """It starts afresh, since an earlier atlas has seen what a trial holds out."""
        unwatched = replace(self, checkpoint=None, progress=False, monitor=None)
        return replace(unwatched, earlier=None, is_trial=True)

    def sampler(self, grouping: Grouping, images_at_once: int = 240) -> Sampler:
        return Sampler(
            self.train.images.to(self.device), self.train.class_ids, grouping, images_at_once
        )

    def expecting(self, name: str, value: object) -> Self:
        """With a checkpoint that is refused if this, which the settings do not fix, has changed."""
        if self.checkpoint is None:
            return self
        data, settings = self.checkpoint.identity.values()
        settings = settings | {name: digest((), value)[:8]}
        return replace(self, checkpoint=Checkpoint(self.checkpoint.path, data, settings))

    @property
    def images_per_class(self) -> float:
        return len(self.train.images) / len(self.classes)

    @property
    def shape(self) -> Shape:
        return self.data.shape


def _examples(data: Split, class_ids: Tensor, kept: Tensor, held: Tensor) -> list[Examples]:
    parts = kept, held if len(held) else kept
    return [Examples(Selection(data.images, part), class_ids[part]) for part in parts]
