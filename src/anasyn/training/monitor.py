"""What a run shows of itself as it goes: its loss, and its accuracy on held-out images."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anasyn import processes
from anasyn.classifiers.files import Milestone
from anasyn.data.images import Selection, to_unit
from anasyn.seeds import stream

VALIDATIONS = 20
"""In a run, at most. Each costs about as much as ten updates."""
MAX_IMAGES, MAX_SEARCHES = 500, 10_000
"""In one validation."""

Answers = Callable[[Tensor], Tensor]
"""From flat images to the class ids that the model gives them as it stands."""


class Update(NamedTuple):
    """What `fit` tells `on_update` after each update of the weights."""

    number: int
    """From 1 to `total`."""
    total: int
    loss: float
    accuracy: float | None
    """On some of the held-out images, after about every twentieth of the run. Otherwise None."""


class Monitor:
    def __init__(
        self,
        images: Tensor | Selection,
        class_ids: Tensor,
        on_update: Callable[[Update], object] | None,
    ) -> None:
        rows = torch.randperm(len(class_ids), generator=stream("monitor"))[:MAX_IMAGES]
        self.images, self.class_ids = to_unit(images[rows]).flatten(1), class_ids[rows]
        self.on_update = on_update if processes.is_main_process() else None
        self.history: list[Milestone] = []
        """One for each round."""

    def updated(self, number: int, total: int, loss: Tensor, accuracy: float | None = None) -> None:
        if self.on_update:  # reading a loss waits for the GPU
            self.on_update(Update(number, total, float(loss), accuracy))

    def finished_round(
        self, number: int, total: int, losses: Sequence[Tensor], answers: Answers, searches: int
    ) -> None:
        """After update `number`. `searches` is about how many each answer takes."""
        done, accuracy = self.history[-1].update if self.history else 0, None
        if VALIDATIONS * number // total > VALIDATIONS * done // total:
            count = math.ceil(MAX_SEARCHES / searches)
            with torch.no_grad():
                given = answers(self.images[:count].to(losses[0].device)).cpu()
            accuracy = float((given == self.class_ids[:count]).double().mean())
        processes.average([mean := torch.stack(list(losses)).mean()])
        self.history.append(Milestone(number, float(mean), accuracy))
        self.updated(number, total, losses[-1], accuracy)

    def status(self) -> str:
        known = [point.accuracy for point in self.history if point.accuracy is not None]
        parts = [f"loss {point.loss:.3g}" for point in self.history[-1:]]
        return ", ".join(parts + [f"validation accuracy {share:.1%}" for share in known[-1:]])
