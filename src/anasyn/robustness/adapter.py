"""Anyone's module or function as a map from images to logits, or an error that says why not."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anasyn.errors import AnasynError, first_line
from anasyn.pipelines.base import Energies, Pipeline
from anasyn.progress import notify

Predictor = Callable[..., Any]

PROBED_IMAGES = 32
REPEATS = 3
PRECISIONS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ROUNDOFFS = 16
"""Two calls may differ by this many roundoffs of the largest logit: a GPU adds in any order."""
BATCH_EFFECT = 0.05
"""Another batch may move a logit by this share of the largest, as it does in a quantised model."""


class Adapter(Pipeline):
    """Calls a predictor in its own precision, and finds the logits in what it returns.

    `images` are float32 NCHW, and are used to try the predictor out.
    """

    def __init__(self, predictor: Predictor, images: Tensor) -> None:
        super().__init__()
        self.predictor, self.images = predictor, images[:PROBED_IMAGES]
        self.takes_logarithm, self.differentiable = False, True
        weights = (t.dtype for t in _tensors_of(predictor) if t.is_floating_point())
        failures = []
        for self.dtype in dict.fromkeys([next(weights, torch.float32), *PRECISIONS]):
            try:
                scores = self.logits(self.images)
                break
            except AnasynError as error:
                failures.append(error)
        else:
            raise failures[0]
        self.classes = scores.shape[1]
        # Probabilities flatten out far from a boundary, which would stall the attacks.
        self.takes_logarithm = bool((scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-3)

    def forward(self, images: Tensor) -> Energies:
        logits = self.logits(images.unflatten(1, self.images.shape[1:]))
        return Energies(-logits, torch.zeros(len(images)))

    def logits(self, images: Tensor) -> Tensor:
        # Always a copy, in case the predictor changes its input in place.
        given = (images if self.differentiable else images.detach()).to(self.dtype, copy=True)
        try:
            output = self.predictor(given)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise AnasynError(
                f"The module failed on a float tensor of shape {tuple(images.shape)} ({cause}). It "
                "must take NCHW batches of any size: export it with a dynamic first axis."
            ) from error
        scores = _scores_in(output, len(images)).to(images.device)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return scores.clamp(min=1e-37).log() if self.takes_logarithm else scores

    def find_gradient(self) -> None:
        """Where there is none, attacks go without, and the checks then flag the result."""
        images = self.images.clone().requires_grad_()
        try:
            with torch.enable_grad():
                torch.autograd.grad(self.logits(images).sum(), images)
        except (AnasynError, RuntimeError):
            self.differentiable = False
            notify("The module gives no gradient, so only the gradient-free attacks can work.")

    def instability(self) -> str | None:
        """Why one image does not always get the same logits, if it does not."""
        first = self.logits(self.images).nan_to_num(0, 0, 0)
        scale = first.abs().max()

        def change(count: int) -> Tensor:
            again = self.logits(self.images[:count]).nan_to_num(0, 0, 0)
            return (again - first[:count]).abs().max()

        rounding = min(ROUNDOFFS * torch.finfo(self.dtype).eps, 0.01) + 1e-5
        if any(change(len(first)) > rounding * scale for _ in range(REPEATS)):
            return "The module is random: it gave the same images other logits the second time"
        if change(1) > BATCH_EFFECT * scale:
            return "The module's logits depend on the rest of the batch, as in training mode"
        return None


def as_callable(predictor: object) -> Predictor:
    if isinstance(predictor, torch.export.ExportedProgram):
        return predictor.module()
    if not callable(predictor):
        raise AnasynError(
            f"A {type(predictor).__name__} cannot be evaluated. Pass a model from anasyn.load, or "
            "a module or function from images to logits."
        )
    return predictor


def device_of(predictor: Predictor, images: object) -> torch.device:
    """That of its weights or, if it shows none, that on which the user keeps the images."""
    given = images if isinstance(images, Tensor) else torch.empty(0)
    return next(_tensors_of(predictor), given).device


@contextmanager
def evaluating(predictor: Predictor) -> Iterator[None]:
    """In eval mode and without gradients. The predictor is left as it was."""
    parts = list(predictor.modules()) if isinstance(predictor, nn.Module) else []
    modes = [part.training for part in parts]
    if isinstance(predictor, nn.Module):
        with suppress(NotImplementedError):  # torch.export fixes the mode for good
            predictor.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for part, training in zip(parts, modes, strict=True):
            part.training = training


def _tensors_of(predictor: Predictor) -> Iterator[Tensor]:
    if not isinstance(predictor, nn.Module):
        return iter(())
    return itertools.chain(predictor.parameters(), predictor.buffers())


def _scores_in(output: Any, images: int) -> Tensor:
    """The output itself, its part `logits`, or its only part with scores for each image."""
    found = output.get("logits", output) if isinstance(output, Mapping) else output
    found = getattr(found, "logits", found)
    parts = list(found.values()) if isinstance(found, Mapping) else found
    parts = parts if isinstance(parts, tuple | list) else [parts]
    tensors = [torch.as_tensor(part) for part in parts if isinstance(part, Tensor | np.ndarray)]
    fitting = [t for t in tensors if t.ndim == 2 and len(t) == images and t.shape[1] > 1]
    if len(fitting) != 1:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no"
        raise AnasynError(
            "The module must return one logit per class, for at least two classes, but for "
            f"{images} images it returned a {type(output).__name__} with {shapes} values. Pass a "
            "function that returns just the logits; a single logit z becomes the pair (0, z)."
        )
    return fitting[0]
