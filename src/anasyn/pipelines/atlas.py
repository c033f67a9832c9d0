"""The atlas: linear charts cover each class, so the search is exact and radii are proved."""

import copy
import math
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from anasyn.generators.chart_likelihoods import ChartLikelihood, make_chart_likelihood
from anasyn.generators.charts import Charts, Solved
from anasyn.lenses.base import Lens
from anasyn.lenses.subspace import Subspace
from anasyn.lenses.trained import TrainedLens
from anasyn.pipelines.base import Energies, Evidence, Pipeline, Radii
from anasyn.pipelines.drawing import descend_in_pixels
from anasyn.pipelines.explanations import Samples
from anasyn.proofs.export import ProvingAtlas
from anasyn.proofs.prover import NORMS, Prover
from anasyn.proofs.rejection import rejection_radii
from anasyn.search.screen import Screen
from anasyn.seeds import stream
from anasyn.specs import Blueprint, ChartsSpec, LensSpec

AnyLens = TypeVar("AnyLens", bound=Lens)


class SolvedAtlas(nn.Module, Generic[AnyLens]):
    """An atlas's weights in one precision, ready to give energies (images, classes)."""

    def __init__(self, lens: AnyLens, charts: Solved, likelihood: ChartLikelihood) -> None:
        super().__init__()
        self.lens, self.charts, self.likelihood = lens, charts, likelihood

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.charts.centres.dtype)
        points = self.lens(images)
        return self.likelihood.energies(self.charts.class_scores(points), images, points, self.lens)


class AtlasPipeline(Pipeline, Generic[AnyLens]):
    """A class's energy is its best chart's, so behind the lens, classifying is one matrix product.

    The answer is always that of the float64 atlas, for which radii are proved: an image whose
    margin float32 could get wrong is scored again.
    """

    certified_norms = NORMS
    values_at_once = 800_000
    """So little is done per pixel that larger batches lose their time to memory."""
    tries_float32 = True

    def __init__(self, blueprint: Blueprint, lens: AnyLens) -> None:
        super().__init__()
        self.blueprint, self.lens, spec = blueprint, lens, blueprint.spec(ChartsSpec)
        self.charts = Charts(len(blueprint.classes), spec.charts, spec.rank, spec.dimensions)
        self.likelihood = make_chart_likelihood(spec, blueprint.shape)
        self.max_threshold = self.likelihood.max_threshold
        self.solved: dict[torch.dtype, SolvedAtlas[AnyLens]] = {}

    @torch.no_grad()
    def prepare(self) -> None:
        lens, charts = self.lens.exact(), self.charts.solve(torch.float64).contracted()
        self.solved = {
            dtype: SolvedAtlas(copy.deepcopy(lens).to(dtype), charts.to(dtype), self.likelihood)
            for dtype in (torch.float32, torch.float64)
        }
        self.proofs = Prover(lens, charts, self.blueprint.shape.pixels, self.likelihood.floor)
        vars(self).pop("screen", None)

    @cached_property
    def screen(self) -> Screen | None:
        exact, quick = (self.solved[dtype].charts for dtype in (torch.float64, torch.float32))
        return Screen(exact, quick) if Screen.helps(exact) else None

    def forward(self, images: Tensor) -> Energies:
        searches = torch.full((len(images),), len(self.blueprint.classes))
        quick, exact = self.solved[torch.float32], self.solved[torch.float64]
        if not self._tries_float32(images):
            return Energies(exact(images).float(), searches)
        points, errors = quick.lens.with_errors(images)
        scores = quick.charts.class_scores(points)
        energies = self.likelihood.energies(scores, images, points, quick.lens)
        if len(close := _close_calls(scores, self._doubts(points, errors))):
            energies = energies.index_copy(0, close, exact(images[close]).float())
        return Energies(energies, searches)

    def answers(self, images: Tensor) -> Tensor:
        if not self._tries_float32(images):
            return super().answers(images)
        quick = self.solved[torch.float32]
        points, errors = quick.lens.with_errors(images)
        doubts = self._doubts(points, errors)
        if len(points) >= Screen.MIN_POINTS and self.screen:
            scores = self.screen.class_scores(points, torch.from_numpy(doubts))
        else:
            scores = quick.charts.class_scores(points)
        answers = torch.from_numpy(scores.numpy().argmin(1))
        if len(close := _close_calls(scores, doubts)):
            answers[close] = self.solved[torch.float64](images[close]).float().argmin(1)
        return answers

    def evidence(self, images: Tensor, count: int) -> Evidence:
        energies = self(images).values
        leading = energies.argsort(dim=1, stable=True)[:, :count]
        pictures = self.drawings(images, leading)
        return Evidence(
            energies, leading, energies.gather(1, leading), pictures, [[]] * len(images)
        )

    def drawings(self, images: Tensor, class_ids: Tensor) -> Tensor:
        """(images, count, pixels): each image as the classes in its row would draw it."""
        raise NotImplementedError

    def samples(self, count: int) -> list[Samples]:
        classes, device = self.blueprint.classes.tolist(), self.charts.centres.device
        charts = torch.arange(len(self.charts.centres), device=device).view(len(classes), -1)
        pictures = self._chart_pictures(charts[:, :count].flatten()).clamp(0, 1).cpu().numpy()
        by_class = pictures.reshape(len(classes), -1, *self.blueprint.shape)
        return [Samples([name], some) for name, some in zip(classes, by_class, strict=True)]

    def prover(self, norm: str) -> Radii:
        return lambda images: self.proofs.radii(images, norm)

    def rejection_prover(self, surely_rejects: Callable[[Tensor, Tensor], Tensor]) -> Radii:
        return partial(rejection_radii, self.proofs, self.likelihood, surely_rejects)

    def exportable(self) -> nn.Module:
        # ONNX Runtime has no convolution in float64.
        precision = torch.float32 if self.proofs.matrix is None else torch.float64
        return ProvingAtlas(self.solved[precision].lens, self.likelihood, self.proofs)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """The solved copies follow the weights to another device."""
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        if self.solved:
            self.prepare()
        return self

    def _tries_float32(self, images: Tensor) -> bool:
        """Not under `torch.func`, whose tensors NumPy cannot read."""
        is_plain = not torch._C._are_functorch_transforms_active()
        return self.tries_float32 and is_plain and _float32_is_ieee(images.device)

    def _doubts(self, points: Tensor, errors: Tensor) -> NDArray[np.float32]:
        """In NumPy, whose calls cost a fifth of torch's. For one image, calls are all the cost."""
        lengths = torch.linalg.vector_norm(points.detach(), dim=1).numpy()
        return self.proofs.float32_doubt(lengths, errors.detach().numpy())

    def _chart_pictures(self, charts: Tensor) -> Tensor:
        raise NotImplementedError


class SubspaceAtlas(AtlasPipeline[Subspace]):
    """Its charts lie among the images, so they draw in closed form."""

    values_at_once = 1_600_000
    """It holds no feature maps, and the screen makes several calls for each class of a batch."""

    def __init__(self, blueprint: Blueprint) -> None:
        dimensions = blueprint.spec(ChartsSpec).dimensions
        super().__init__(blueprint, Subspace(blueprint.shape.pixels, dimensions))
        # Where brightness is free, a photograph's margins are small beside its float32 error.
        self.tries_float32 = not self.likelihood.through_zero

    def drawings(self, images: Tensor, class_ids: Tensor) -> Tensor:
        lens, charts = (quick := self.solved[torch.float32]).lens, quick.charts
        points = lens(images)
        by_class = charts.scores(points, charts.along(points)).T.unflatten(1, (-1, charts.each))
        best = class_ids * charts.each + by_class.argmin(2).gather(1, class_ids)
        drawn: Tensor = (points[:, None] - charts.residuals(best, points[:, None])) @ lens.axes.T
        return (drawn + self.likelihood.background(images, lens)[:, None]).clamp(0, 1)

    def _chart_pictures(self, charts: Tensor) -> Tensor:
        centres, tangents = self.charts.centres[charts], self.charts.tangents[charts]
        return self.likelihood.samples(centres, tangents, self.solved[torch.float32].lens)


class TrainedLensAtlas(AtlasPipeline[TrainedLens]):
    """Its charts pass through zero. A lens's gain is arbitrary, so drawings go by angles alone."""

    RIVAL_WEIGHT = 0.15
    """A drawing also moves away from the best other class. At 0.7 it runs away from the image."""
    MAX_CHANGE = 0.5
    """Of an image's contrast, so that it can still be recognised in its drawings."""
    CHANGE_COST = 0.05
    """In cosines to a chart. With it, a class that fits better changes an image less."""
    SAMPLE_CHANGE, SAMPLE_CONTRAST = 0.03, 0.12
    """As deviations of pixels: how far a sample may lie from its sketch, and the least contrast at
    which it is shown. Light digits and dark ones all but cancel in a sketch."""

    sketches: Tensor
    """(charts, pixels): the mean of each chart's training images. Samples start from them, since
    many pictures that nobody could read have their points on a chart too."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint, TrainedLens(blueprint.spec(LensSpec), blueprint.shape))
        sketches = torch.zeros(len(self.charts.centres), blueprint.shape.pixels)
        self.register_buffer("sketches", sketches)
        # Without oneDNN, torch may convolve by Winograd's method, whose rounding we do not bound.
        self.tries_float32 = torch.backends.mkldnn.is_available() or not self.lens.convolutions

    def drawings(self, images: Tensor, class_ids: Tensor) -> Tensor:
        lengths = self.MAX_CHANGE * self.lens.contrasts(images)
        images = images.unflatten(1, self.blueprint.shape)
        pictures = [self._drawn(images, ids, lengths, self.CHANGE_COST) for ids in class_ids.T]
        return torch.stack(pictures, dim=1).flatten(2)

    def _chart_pictures(self, charts: Tensor) -> Tensor:
        shape = self.blueprint.shape
        grain = torch.randn(len(charts), 1, *shape[1:], generator=stream("samples"))
        starts = self.sketches[charts].unflatten(1, shape) + 0.005 * grain.to(charts.device)
        lengths = starts.new_full((len(charts),), self.SAMPLE_CHANGE * math.sqrt(shape.pixels))
        parts = (
            some.split(self.batch_size) for some in (starts, charts // self.charts.each, lengths)
        )
        pictures = torch.cat(list(map(self._drawn, *parts)))
        details = pictures - pictures.mean((2, 3), keepdim=True)
        contrasts = details.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-6
        return pictures + details * (self.SAMPLE_CONTRAST / contrasts - 1).clamp(min=0)

    def _drawn(self, images: Tensor, class_ids: Tensor, lengths: Tensor, cost: float = 0) -> Tensor:
        quick = self.solved[torch.float32]

        def loss(pictures: Tensor) -> Tensor:
            scores = quick.charts.class_scores(F.normalize(quick.lens(pictures.flatten(1))))
            # Not their squares, which are flat for a class that draws none of the image.
            cosines, own = (1e-6 - scores).sqrt(), class_ids.clone()[:, None]
            rival = cosines.scatter(1, own, 0).amax(1, keepdim=True)
            return self.RIVAL_WEIGHT * rival - cosines.gather(1, own)

        grain = max(2, self.blueprint.spec(LensSpec).stride)
        return descend_in_pixels(loss, images, lengths, cost, grain)


def _close_calls(scores: Tensor, doubts: NDArray[np.float32]) -> Tensor:
    """The rows whose margins float32 could have got wrong. A margin that is no number is one."""
    best = np.partition(scores.detach().numpy(), 1)
    return torch.from_numpy(np.flatnonzero(~(best[:, 1] - best[:, 0] > doubts)))


def _float32_is_ieee(device: torch.device) -> bool:
    """False wherever a product might use TF32 or bfloat16, or oneDNN has been switched off."""
    mkldnn: Any = torch.backends.mkldnn
    precisions = {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision}
    # These lower oneDNN's precision behind torch's back. Guides to ARM servers advise them.
    for variable in ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"):
        precisions.add(os.environ.get(variable, "strict").lower())
    return device.type == "cpu" and mkldnn.enabled and precisions <= {"none", "ieee", "strict"}
