"""What a page shows of one model. `pages/parts.html` lays it out."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from anasyn.classifiers.classifier import Classifier
from anasyn.pipelines.explanations import Explanation
from anasyn.report.plots import draw_training
from anasyn.report.trees import draw_node_accuracies
from anasyn.robustness.accuracy import wilson_interval
from anasyn.robustness.results import Evaluation

MAX_MATRIX = 50
"""Classes. With more, a page lists the commonest confusions instead."""
CONFUSIONS = 20
PICTURES_PER_MISTAKE = 7
"""The image, and three drawings with their differences."""


class ClassResult(NamedTuple):
    label: Any
    images: int
    accuracy: float
    interval: tuple[float, float]
    rejected: float
    mostly_taken_for: Any | None


class Mistake(NamedTuple):
    name: str
    label: Any
    explanation: Explanation


class Section:
    """`files` has a name for each image that `evaluate` was given."""

    def __init__(
        self, model: Classifier, evaluation: Evaluation, files: NDArray[Any] | None
    ) -> None:
        self.model, self.evaluation, self.files = model, evaluation, files
        self.wrong = np.flatnonzero(evaluation.predictions != evaluation.labels)
        pairs = zip(evaluation.labels.tolist(), evaluation.predictions.tolist(), strict=True)
        self.counts = Counter(pairs)
        self.confusions = [
            (*pair, n) for pair, n in self.counts.most_common() if pair[0] != pair[1]
        ]
        """(label, answer, images), the commonest first."""

    def by_class(self) -> list[ClassResult]:
        """The least accurate first."""
        labels, rejected, results = self.evaluation.labels, self.evaluation.rejected, []
        assert rejected is not None
        taken_for = {label: answer for label, answer, _ in reversed(self.confusions)}
        rejections = Counter(labels[rejected].tolist())
        for label, images in sorted(Counter(labels.tolist()).items()):
            share = self.counts[label, label] / images
            figures = share, wilson_interval(share, images), rejections[label] / images
            results.append(ClassResult(label, images, *figures, taken_for.get(label)))
        return sorted(results, key=lambda result: result.accuracy)

    def matrix(self) -> dict[Any, list[int]]:
        """Empty if it would be too large."""
        classes = self.model.classes.tolist() * (len(self.model.classes) <= MAX_MATRIX)
        return {label: [self.counts[label, answer] for answer in classes] for label in classes}

    def commonest_confusions(self) -> list[tuple[Any, Any, int]]:
        return self.confusions[:CONFUSIONS]

    def mistakes(self, count: int) -> list[Mistake]:
        """The most confident."""
        evaluation = self.evaluation
        assert evaluation.confidences is not None
        rows = self.wrong[np.argsort(-evaluation.confidences[self.wrong], kind="stable")[:count]]
        files, indices = self.files, evaluation.indices[rows]
        names = [f"image {index}" if files is None else files[index] for index in indices]
        explanations = self.model.explain(evaluation.images[rows])
        return list(map(Mistake, names, evaluation.labels[rows].tolist(), explanations))

    def tree(self) -> Figure | None:
        return draw_node_accuracies(self.evaluation.nodes) if self.evaluation.nodes else None

    def training(self) -> Figure | None:
        record = self.model.record
        return draw_training(record.history) if record and record.history else None
