"""The model under attack, as the attacks see it: flat images in, margins and gradients out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.classifier import Classifier
from anasyn.data.images import Shape
from anasyn.errors import AnasynError
from anasyn.pipelines.base import Pipeline
from anasyn.robustness.adapter import Predictor
from anasyn.robustness.pgd import Margin, differentiate, over_best_other
from anasyn.tensors import digest


class Victim:
    """The user's `module`, as a pipeline that sees at most `batch_size` images at once."""

    temperature = 1.0

    def __init__(
        self, module: Predictor, pipeline: Pipeline, classes: int, shape: Shape, batch_size: int
    ) -> None:
        self.module, self.pipeline, self.shape = module, pipeline, shape
        self.classes: NDArray[Any] = np.arange(classes)
        self.batch_size = self.clean_batch_size = batch_size

    def call(self, images: Tensor) -> Tensor:
        return -self.pipeline.forward(images).values

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """The real predictor."""
        return torch.cat([self.call(batch) for batch in images.split(self.batch_size)])

    def margins(self, images: Tensor, class_ids: Tensor) -> Tensor:
        """The true class's logit minus the best other. Below zero, the answer is wrong."""
        return over_best_other(self.logits(images), class_ids)

    def margin(self, class_ids: Tensor, rivals: Tensor | None, *, unrolled: bool = False) -> Margin:
        """Over `rivals`, or else over the best other class.

        A margin, because cross-entropy on large energies underflows and fakes robustness.
        """
        if rivals is None:
            return self.batched(lambda x, y: over_best_other(self.call(x), y), class_ids)
        pairwise = partial(self.pipeline.margin, unrolled=unrolled)
        return self.batched(lambda *rows: pairwise(*rows) / self.temperature, class_ids, rivals)

    def batched(self, margins_of: Callable[..., Tensor], *columns: Tensor) -> Margin:
        """From a differentiable function of images and of their rows of `columns`."""

        def in_batch(images: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
            return differentiate(lambda points: margins_of(points, *rows).float(), images)

        def margin(images: Tensor) -> tuple[Tensor, Tensor]:
            batches = (tensor.split(self.batch_size) for tensor in (images, *columns))
            margins, gradients = zip(*map(in_batch, *batches), strict=True)
            return torch.cat(margins), torch.cat(gradients)

        return margin

    def classify(self, images: Tensor) -> dict[str, NDArray[Any]]:
        """Columns with a row for each image."""
        if (logits := self.logits(images)).isnan().any():
            raise AnasynError("The module returns NaN for some of these images.")
        return {"answers": logits.argmax(dim=1).cpu().numpy()}

    def identity(self) -> str | None:
        """What tells it from other models in a later run. Nothing does that for a function."""
        weights = [value for value in self.pipeline.state_dict().values() if torch.is_tensor(value)]
        return digest(weights, self.module) if weights else None

    def with_larger_search(self, factor: int) -> "Victim | None":
        return None


class ClassifierVictim(Victim):
    def __init__(self, model: Classifier, batch_size: int) -> None:
        super().__init__(model, model.pipeline, len(model.classes), model.shape, batch_size)
        self.model, self.classes, self.clean_batch_size = model, model.classes, model.batch_size
        self.temperature = float(model.rejector.temperature)

    def call(self, images: Tensor) -> Tensor:
        return self.model.forward(images.unflatten(1, self.shape))

    def classify(self, images: Tensor) -> dict[str, NDArray[Any]]:
        result = self.model.classify(images.unflatten(1, self.shape))
        names = "confidence", "rejected", "novelty", "searches"
        columns = {name: getattr(result, name) for name in names}
        return columns | {"answers": result.energies.argmin(axis=1)}

    def identity(self) -> str:
        return digest(self.model.state_dict().values(), self.pipeline.blueprint)

    def with_larger_search(self, factor: int) -> Victim | None:
        if (changes := self.pipeline.larger_search(factor)) is None:
            return None
        return ClassifierVictim(self.model.with_search(**changes), self.batch_size)
