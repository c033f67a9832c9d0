"""Lower bounds on charts' energies, which rule out most classes at a fraction of the cost.

A chart's energy is d'M d + b, with M = I - U'U. For any few directions W, Cauchy and Schwarz give

    d'M d >= |Q d|^2,    Q = inv(L) W'M,  L L' = W'M W.

W is chosen so that little is lost where the other charts lie.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.generators.charts import Solved
from anasyn.search.tiles import bucketed
from anasyn.tensors import dot


class Screen:
    DIRECTIONS = 8
    """For each chart. On handwriting they leave about two classes of ten."""
    ITERATIONS = 4
    RIDGE = 1e-6
    """Added to W'M W. It only lowers the bounds, by far more than float64 could raise them."""
    MIN_CLASS_ROWS, MIN_POINTS = 200, 100
    """With less work for each class, one product for all is quicker than a product for each."""
    ROWS_STEP = 16
    """A class's points are padded to a multiple of this, so that few products are compiled."""

    def __init__(self, charts: Solved, quick: Solved) -> None:
        """From the same charts in float64 and in float32. Its errors are those of the second."""
        centres, frames = charts.centres, charts.frames
        middle, spread = centres.mean(0), centres.T.cov(correction=0)
        away = (centres - middle)[:, None]  # (charts, 1, dimensions)
        rows = torch.linalg.eigh(spread)[1].T[-self.DIRECTIONS :].expand(len(centres), -1, -1)
        for _ in range(self.ITERATIONS):  # toward the leading solutions of S M w = w times a number
            rows = rows - rows @ frames.mT @ frames
            rows = torch.linalg.qr((rows @ spread + rows @ away.mT @ away).mT).Q.mT
        across = rows - rows @ frames.mT @ frames  # W'M, (charts, directions, dimensions)
        ridge = self.RIDGE * torch.eye(rows.shape[1], device=rows.device)
        lower = torch.linalg.cholesky(across @ rows.mT + ridge)
        bounding = torch.linalg.solve_triangular(lower, across, upper=False)
        self.bounds = Solved.of(centres, bounding, charts.offsets, charts.each).to(torch.float32)
        self.classes = quick.by_class()

    @classmethod
    def helps(cls, charts: Solved) -> bool:
        """Charts through zero have no centres from which to choose the directions."""
        rank = charts.frames.shape[1]
        is_large = rank >= 3 * cls.DIRECTIONS and charts.each * rank >= cls.MIN_CLASS_ROWS
        return is_large and bool(charts.centres.any())

    def class_scores(self, points: Tensor, doubts: Tensor) -> Tensor:
        """(points, classes). A class over `doubts` behind the best may have only a lower bound."""
        bounds = self.bounds
        parts = (bounds.along(x).square_().sum(1) for x in points.split(bounds.points_at_once))
        energies = torch.cat(list(parts), dim=1) + bounds.offsets[:, None]
        scores = torch.unflatten(energies, 0, (-1, bounds.each)).amin(1) - dot(points, points)
        is_first = F.one_hot(scores.argmin(0), len(scores)).T.bool()  # (classes, points)
        self._complete(scores, points, is_first)
        best = scores.where(is_first, torch.inf).amin(0)
        self._complete(scores, points, (scores <= best + doubts) & ~is_first)
        return scores.T

    def _complete(self, scores: Tensor, points: Tensor, wanted: Tensor) -> None:
        chosen = wanted.nonzero()[:, 1].split(wanted.sum(1).tolist())
        for charts, own, rows in zip(self.classes, scores, chosen, strict=True):
            if len(rows):
                padded = rows[bucketed(len(rows), self.ROWS_STEP, rows.device)]
                own[rows] = charts.class_scores(points[padded])[: len(rows), 0]
