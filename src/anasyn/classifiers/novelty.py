"""The novelty score: how much stranger an image is than the strangest ordinary ones."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from anasyn.classifiers.appearance import Appearance, Description
from anasyn.data.images import Shape
from anasyn.errors import AnasynError


class Weights(NamedTuple):
    """The numbers that calibration sets. A *spread* runs from a median to a 90th percentile."""

    origin: float = 0.0
    """Energies are counted from here, well under the lowest that ordinary images have."""
    least: float = 1.0
    """The least that an energy counts as, so that it has a logarithm."""
    busyness: float = 0.0
    """The power of the other classes' mean energy by which the best is divided. A busy image is
    hard for every class to draw, and is no stranger for that."""
    spread: float = 1.0
    """Of the logarithm of that ratio."""
    odd_slope: float = 0.0
    """How steeply an odd appearance adds to the score."""
    threshold: float = 0.0
    sharpness: float = 1.0
    """How fast the confidence falls as the score passes zero."""


class Novelty(nn.Module):
    """How badly the answer's class redraws an image, plus how odd the image looks for that class.

    It is in spreads of the first of those, and zero where rejection starts.
    """

    LOWEST_MISFIT = -1.5
    """In spreads. An image that is very easy to draw must not make up for looking odd."""

    offsets: Tensor
    """(classes,): the logarithm of each class's typical ratio."""
    odd_from: Tensor
    """(classes,): the oddness up to which an appearance adds nothing."""
    weights: Tensor
    """The fields of `Weights`."""

    def __init__(self, classes: int, shape: Shape) -> None:
        super().__init__()
        self.describe = Description(shape)
        self.appearance = Appearance(classes, self.describe.size)
        self.register_buffer("offsets", torch.zeros(classes))
        self.register_buffer("odd_from", torch.zeros(classes))
        self.register_buffer("weights", torch.tensor(Weights()))

    @classmethod
    def loaded(cls, classes: int, shape: Shape, tensors: Mapping[str, Tensor]) -> Self:
        novelty = cls(classes, shape)
        expected = {name: tensor.shape for name, tensor in novelty.state_dict().items()}
        if expected == {name: tensor.shape for name, tensor in tensors.items()}:
            novelty.load_state_dict(tensors)
            w = Weights(*novelty.weights.tolist())
            if min(w.least, w.spread, w.sharpness) > 0 and min(w.busyness, w.odd_slope) >= 0:
                return novelty
        raise AnasynError("it is damaged: its novelty score has the wrong form.")

    def forward(self, energies: Tensor, images: Tensor, class_ids: Tensor) -> Tensor:
        """(images,), for flat images and their energies, if `class_ids` are their answers."""
        return self.of(energies, self.appearance(self.describe(images), class_ids), class_ids)

    def of(self, energies: Tensor, oddness: Tensor, class_ids: Tensor) -> Tensor:
        misfits = self.misfits(*own_and_others(energies, class_ids), class_ids)
        return self.total(misfits, oddness - self.odd_from[class_ids])

    def misfits(self, own: Tensor, others: Tensor, class_ids: Tensor) -> Tensor:
        """It rises with a class's `own` energy, and falls with the mean of the `others`."""
        w = self.named_weights
        own, others = ((some - w.origin).clamp(min=w.least).log() for some in (own, others))
        return (own - w.busyness * others - self.offsets[class_ids]) / w.spread

    def total(self, misfits: Tensor, excess_oddness: Tensor) -> Tensor:
        w = self.named_weights
        odd = w.odd_slope * excess_oddness.relu()
        return misfits.clamp(min=self.LOWEST_MISFIT) + odd - w.threshold

    @property
    def named_weights(self) -> Weights:
        """As tensors with no axes, which follow a state dict and a device."""
        return Weights(*self.weights.unbind())  # type: ignore[arg-type]


def own_and_others(energies: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The energy of each image's class, and the mean of the other classes'."""
    own = energies.gather(1, class_ids[:, None])[:, 0]
    others = energies.scatter(1, class_ids[:, None], 0).sum(1) / (energies.shape[1] - 1)
    return own, others
