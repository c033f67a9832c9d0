"""What the objectives of both kinds of atlas share."""

from typing import Any

import torch
from torch import Tensor

from anasyn.pipelines.atlas import AtlasPipeline


class ChartObjective:
    searches_per_answer = 1
    atlas: AtlasPipeline[Any]

    def answers(self, images: Tensor) -> Tensor:
        charts = self.atlas.charts.solve(torch.float32)
        return charts.class_scores(self.atlas.lens(images)).argmin(1)
