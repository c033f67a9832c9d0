"""The atlas: linear charts cover each class, so the search is exact and radii are proved."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from anasyn.generators.chart_likelihoods import ChartLikelihood, make_chart_likelihood
from anasyn.generators.charts import Charts, Solved
from anasyn.lenses.subspace import Subspace
from anasyn.pipelines.base import Energies, Evidence, Pipeline, Radii
from anasyn.pipelines.explanations import Samples
from anasyn.proofs.prover import NORMS, Prover
from anasyn.specs import Blueprint, ChartsSpec


class SolvedAtlas(nn.Module):
    """An atlas's weights in one precision, ready to give energies (images, classes)."""

    def __init__(self, lens: Subspace, charts: Solved, likelihood: ChartLikelihood) -> None:
        super().__init__()
        self.lens, self.charts, self.likelihood = lens, charts, likelihood

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.charts.centres.dtype)
        points = self.lens(images)
        return self.likelihood.energies(self.charts.class_scores(points), images, points, self.lens)


class AtlasPipeline(Pipeline):
    """A class's energy is its best chart's, so classifying is one matrix product.

    The answer is always that of the float64 charts, for which radii are proved: an image whose
    margin float32 could get wrong is scored again.
    """

    certified_norms = NORMS
    values_at_once = 800_000
    """So little is done per pixel that larger batches lose their time to memory."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, spec = blueprint, blueprint.spec(ChartsSpec)
        self.lens = Subspace(blueprint.shape.pixels, spec.dimensions)
        self.charts = Charts(len(blueprint.classes), spec.charts, spec.rank, spec.dimensions)
        self.likelihood = make_chart_likelihood(spec, blueprint.shape)
        self.max_threshold = self.likelihood.max_threshold
        self.solved: dict[torch.dtype, SolvedAtlas] = {}

    @torch.no_grad()
    def prepare(self) -> None:
        lens, charts = self.lens.exact(), self.charts.solve(torch.float64).contracted()
        self.solved = {
            dtype: SolvedAtlas(copy.deepcopy(lens).to(dtype), charts.to(dtype), self.likelihood)
            for dtype in (torch.float32, torch.float64)
        }
        self.proofs = Prover(lens, charts)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """The solved copies follow the weights to another device."""
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        if self.solved:
            self.prepare()
        return self

    def forward(self, images: Tensor) -> Energies:
        searches = torch.full((len(images),), len(self.blueprint.classes))
        exact = self.solved[torch.float64]
        # With charts through zero, the margins of a dim image are below what float32 can promise.
        if self.likelihood.through_zero or not _float32_is_ieee(images.device):
            return Energies(exact(images).float(), searches)
        energies = self.solved[torch.float32](images)
        margins = energies.detach().topk(2, largest=False).values.diff()[:, 0]
        close = (margins <= 2 * self.proofs.float32_error(images.detach())).nonzero()[:, 0]
        if len(close):
            energies = energies.index_copy(0, close, exact(images[close]).float())
        return Energies(energies, searches)

    def evidence(self, images: Tensor, count: int) -> Evidence:
        energies, quick = self(images).values, self.solved[torch.float32]
        leading = energies.argsort(dim=1, stable=True)[:, :count]
        points, charts = quick.lens(images), quick.charts
        by_class = charts.scores(points, charts.along(points)).T.unflatten(1, (-1, charts.each))
        best = leading * charts.each + by_class.argmin(2).gather(1, leading)
        drawn = (points[:, None] - charts.residuals(best, points[:, None])) @ quick.lens.axes.T
        pictures = (drawn + self.likelihood.background(images, quick.lens)[:, None]).clamp(0, 1)
        return Evidence(
            energies, leading, energies.gather(1, leading), pictures, [[]] * len(images)
        )

    def samples(self, count: int) -> list[Samples]:
        lens, classes = self.solved[torch.float32].lens, self.blueprint.classes.tolist()
        pictures = self.likelihood.samples(self.charts.centres, self.charts.tangents, lens)
        by_class = pictures.clamp(0, 1).view(len(classes), -1, *self.blueprint.shape)[:, :count]
        return [
            Samples([name], some)
            for name, some in zip(classes, by_class.cpu().numpy(), strict=True)
        ]

    def prover(self, norm: str) -> Radii:
        return lambda images: self.proofs.radii(images, norm)

    def exportable(self) -> nn.Module:
        return self.solved[torch.float64]


def _float32_is_ieee(device: torch.device) -> bool:
    """False wherever a matrix product might use TF32 or bfloat16."""
    mkldnn: Any = torch.backends.mkldnn
    return device.type == "cpu" and mkldnn.matmul.fp32_precision in ("none", "ieee")
