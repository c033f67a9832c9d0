"""An atlas with its radii, as one graph with no branch on a value."""

import torch
from torch import Tensor, nn

from anasyn.generators.chart_likelihoods import ChartLikelihood
from anasyn.generators.charts import Solved
from anasyn.lenses.base import ROUNDOFF, Lens
from anasyn.proofs.prover import Prover


class ProvingAtlas(nn.Module):
    """From flat images to energies (images, classes) and L2 radii, both in float32.

    `lens` is the prover's, in either precision. All that follows it runs in float64. The radii hold
    for this graph's own answers, which within them are the exact atlas's too (docs/atlas.md).
    """

    def __init__(self, lens: Lens, likelihood: ChartLikelihood, prover: Prover) -> None:
        super().__init__()
        self.lens, self.likelihood, self.prover = lens, likelihood, prover
        self.precision = next(iter(lens.state_dict().values())).dtype

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images, stored = images.to(self.precision), self.prover.charts
        # Worked out again in the graph, so that the file holds the frames only once.
        charts = Solved.of(stored.centres, stored.frames, stored.offsets, stored.each)
        if self.precision == torch.float64:
            points = self.lens(images)
            radii = self.prover.point_radii(charts, points)
        else:
            points, errors = (some.double() for some in self.lens.with_errors(images))
            reach = self.prover.point_radii(charts, points)
            radii = ((1 - 1.1 * self.lens.error_growth) * reach - 2.1 * errors).clamp(min=0)
        energies = self.likelihood.energies(charts.class_scores(points), images, points, self.lens)
        return energies.float(), (radii * (1 - 2 * ROUNDOFF)).float()
