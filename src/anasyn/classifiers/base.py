"""What every classifier does, given one function from images to class energies."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anasyn.classifiers.calibration import Calibration
from anasyn.classifiers.explanations import Decision, Explanation, Redrawing, Samples
from anasyn.configs import Config
from anasyn.data.images import Images, Shape, in_batches
from anasyn.data.pictures import PREPARATION
from anasyn.errors import AnasynError
from anasyn.files import PathLike, encode_tensors, write_atomically
from anasyn.generators.likelihoods import Likelihood
from anasyn.progress import track
from anasyn.tensors import full_precision

FORMAT_VERSION = 3
SEEN = "seen"
"""The name, in a model's file, of its training images' fingerprints."""


class Energies(NamedTuple):
    values: Tensor
    """(images, classes). Lower is better."""
    searches: Tensor
    """(images,): the searches that each image took."""


class Evidence(NamedTuple):
    """For a batch of images and a few leading classes each."""

    energies: Tensor
    """(images, leading)."""
    pictures: Tensor
    """(images, leading, pixels)."""
    decisions: list[list[Decision]]


@dataclass(frozen=True)
class Classification:
    """One row per image. Columns follow the model's `classes`."""

    labels: NDArray[Any]
    probabilities: NDArray[Any]
    """Nearly flat for an image that no class can redraw."""
    energies: NDArray[Any]
    """In units of squared pixel error. Lower is better."""
    rejected: NDArray[Any]
    """True where even the best class redraws the image worse than it does ordinary images."""
    searches: NDArray[Any]

    @property
    def confidence(self) -> NDArray[Any]:
        """The probability of each predicted label."""
        confidence: NDArray[Any] = self.probabilities.max(axis=1)
        return confidence


class Classifier(nn.Module):
    """A frozen torch module from float NCHW images in [0, 1] to logits, differentiable in them."""

    CERTIFIED_NORMS: ClassVar[tuple[str, ...]] = ()
    VALUES_AT_ONCE = 2_000_000
    """Bounds a batch's pixels and, loosely, its latents: memory does not grow with the input."""

    def __init__(self, config: Config, classes: NDArray[Any], likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.config = config
        self.classes = classes
        """The labels, in logit order."""
        self.shape = likelihood.shape
        self.calibration = Calibration()
        self.seen: Tensor | None = None
        """Fingerprints of the images that `fit` was given, so that no test need count them."""
        self.held_out_by_position = False
        """True for a model of format 1 or 2, whose held-out quarter was drawn in another way."""

    def energies(self, images: Tensor) -> Energies:
        """Energies of one batch, not empty, of flat images, with their gradient if it is asked."""
        raise NotImplementedError

    def evidence(self, images: Tensor, leading: Tensor) -> Evidence:
        """How the classes in their rows of `leading` redraw these flat images."""
        raise NotImplementedError

    def samples(self, count: int = 8) -> list[Samples]:
        """Up to `count` pictures that each class draws unprompted; for a code, each bit's sides."""
        raise NotImplementedError

    def weights(self) -> Mapping[str, Tensor]:
        """The tensors that a model file holds."""
        raise NotImplementedError

    @classmethod
    def from_weights(
        cls, config: Any, classes: NDArray[Any], shape: Shape, weights: Mapping[str, Tensor]
    ) -> Self:
        raise NotImplementedError

    def with_search(self, **changes: Any) -> Self:
        """The same weights under another search."""
        raise NotImplementedError

    def certify(self, images: Images, norm: str = "l2") -> NDArray[Any]:
        """For each image, a radius within which the predicted class provably cannot change.

        It is in the pixels of the model's input, and covers every changed image in [0, 1].
        """
        raise AnasynError(f"Only an atlas proves radii. {self.way_to_atlas}")

    @property
    def can_start_atlas(self) -> bool:
        """True if each class has a decoder of its own that draws plain pixels."""
        return False

    @property
    def way_to_atlas(self) -> str:
        start = " --start MODEL" * self.can_start_atlas
        return (
            f"This model is {self.config.name}. To make an atlas of it: "
            f"anasyn train DATA --method atlas{start}"
        )

    def with_larger_search(self, factor: int) -> Self | None:
        """The same weights under a search that many times larger, or None if it is exact."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def batch_size(self) -> int:
        return max(1, self.VALUES_AT_ONCE // max(self.shape.pixels, 8 * len(self.classes)))

    def train(self, mode: bool = True) -> Self:
        """A classifier stays in eval mode, even inside a module that trains."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if not (isinstance(images, Tensor) and images.is_floating_point()):
            raise AnasynError("Calling a model needs a float tensor. For other input use predict.")
        if tuple(images.shape[1:]) != self.shape:
            raise AnasynError(
                f"The model takes tensors of shape (N, {', '.join(map(str, self.shape))}), "
                f"not {tuple(images.shape)}."
            )
        # Attacks and finite differences overshoot a little, so only a wrong scale is an error.
        if not ((images - 0.5).abs() <= 1).all():
            raise AnasynError("Pixels must lie in [0, 1], but these have NaN or another scale.")
        parts = [self._batch(batch.float()).values for batch in images.split(self.batch_size)]
        return -torch.cat(parts) / self.calibration.temperature

    def classify(self, images: Images, *, progress: bool = False) -> Classification:
        """Labels, with their probabilities and energies, what was rejected, and the work done."""
        energies, searches = self._map(self._batch, images, progress=progress)
        best = energies.min(dim=1)
        return Classification(
            labels=self.classes[best.indices.numpy()],
            probabilities=self.calibration.floored_logits(energies).softmax(dim=1).numpy(),
            energies=energies.numpy(),
            rejected=(best.values > self.calibration.threshold).numpy(),
            searches=searches.numpy(),
        )

    def predict(self, images: Images) -> NDArray[Any]:
        """The label of each image."""
        (best,) = self._map(lambda batch: (self._batch(batch).values.argmin(dim=1),), images)
        labels: NDArray[Any] = self.classes[best.numpy()]
        return labels

    @torch.inference_mode()
    def explain(self, images: Images, leading: int = 3) -> list[Explanation]:
        """For each image, how the `leading` classes redraw it, and the decisions on the way."""
        if leading < 1:
            raise AnasynError(f"leading must be at least 1, not {leading}.")
        explanations = []
        for batch in filter(len, in_batches(images, self.shape, self.batch_size)[1]):
            result = self.classify(batch)
            ranked = torch.from_numpy(result.energies).argsort(dim=1, stable=True)
            # A class that was not searched has only a rough rank, so a few more get their turn.
            ranked = ranked[:, : leading + 7]
            evidence = self.evidence(batch.flatten(1).to(self.device), ranked.to(self.device))
            pictures = evidence.pictures.unflatten(2, self.shape).cpu().numpy()
            for row, labels in enumerate(self.classes[ranked.numpy()].tolist()):
                drawn = zip(labels, evidence.energies[row].tolist(), pictures[row], strict=True)
                winner, *rivals = (Redrawing([name], *rest) for name, *rest in drawn)
                rivals.sort(key=lambda rival: rival.energy)
                explanations.append(
                    Explanation(
                        image=batch[row].cpu().numpy(),
                        label=labels[0],
                        confidence=float(result.confidence[row]),
                        rejected=bool(result.rejected[row]),
                        reconstructions=[winner, *rivals][:leading],
                        decisions=evidence.decisions[row],
                    )
                )
        return explanations

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        write_atomically(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        """The content of the model's file."""
        header = {
            "format": FORMAT_VERSION,
            "method": self.config.name,
            "config": asdict(self.config),
            "classes": {"dtype": self.classes.dtype.str, "values": self.classes.tolist()},
            "shape": self.shape._asdict(),
            "preparation": PREPARATION,
            "calibration": asdict(self.calibration),
            "held_out_by_position": self.held_out_by_position,
        }
        weights = {name: _smallest(weight) for name, weight in self.weights().items()}
        if self.seen is not None:
            weights[SEEN] = self.seen
        return encode_tensors("model", header, weights)

    def _batch(self, images: Tensor) -> Energies:
        if len(images) == 0:
            none = images.flatten(1)[:, :1].expand(0, len(self.classes))
            return Energies(none, images.new_zeros(0, dtype=torch.long))
        with full_precision(images):
            return self.energies(images.flatten(1))

    @torch.inference_mode()
    def _map(
        self,
        function: Callable[[Tensor], tuple[Tensor, ...]],
        images: Images,
        *,
        progress: bool = False,
    ) -> list[Tensor]:
        """Apply `function` to any kind of images, a batch at a time, and join its results."""
        count, batches = in_batches(images, self.shape, self.batch_size)
        results = [
            [result.cpu() for result in function(next(batches).to(self.device))]
            for _ in track(range(count), "Classifying", show=progress)
        ]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _smallest(weight: Tensor) -> Tensor:
    """Half precision, if that loses nothing."""
    half = weight.half()
    return half if weight.is_floating_point() and half.to(weight.dtype).equal(weight) else weight
