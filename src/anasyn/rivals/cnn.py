"""The small CNN that most people would try first, trained plainly or on adversarial examples."""

import itertools
import time
from collections.abc import Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape, to_unit
from anasyn.data.labels import find_classes
from anasyn.data.splits import Split
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, over_best_other, pgd
from anasyn.robustness.threats import Threat

CHANNELS = (16, 32, 64)
BATCH, SHIFT, DROPOUT, PEAK_RATE = 32, 2, 0.3, 3e-3
"""The usual recipe. The shift is in pixels."""
SCHEDULE_STEPS = 1500
"""The learning rate's one cycle has this many steps, however long the run."""
ATTACK_STEPS, RAMP = 5, 0.2
"""The radius rises over this share of the run. At its full size at once, a CNN may not start."""


def small_cnn(shape: Shape, classes: int) -> nn.Module:
    """Untrained: three blocks of 3x3 convolution, batch norm, ReLU and max pooling."""
    network, (height, width) = nn.Sequential(), shape[1:]
    for inputs, outputs in itertools.pairwise((shape.channels, *CHANNELS)):
        pool = min(2, height), min(2, width)
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        network.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(pool)])
        height, width = height // pool[0], width // pool[1]
    features = CHANNELS[-1] * height * width
    network.extend([nn.Flatten(), nn.Dropout(DROPOUT), nn.Linear(features, classes)])
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def for_seconds(seconds: float) -> Iterator[float]:
    """A budget: before each update, the share of it that is spent."""
    started, spent = time.perf_counter(), 0.0
    while spent < 1:
        yield spent
        spent = (time.perf_counter() - started) / seconds


def train_cnn(
    data: Split,
    budget: Iterable[float],
    threat: Threat | None = None,
    *,
    seed: int = 0,
    device: torch.device | None = None,
) -> nn.Module:
    """Its logits follow the sorted classes. With a `threat`, it trains on PGD's examples."""
    (classes, class_ids), device = find_classes(data.labels), device or torch.device("cpu")
    # torch's own layers draw from its global streams.
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        network = small_cnn(data.shape, len(classes)).to(device)
        optimiser = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, SCHEDULE_STEPS)
        for spent in budget:
            rows = torch.randint(len(data), (BATCH,))
            images = _shifted(to_unit(data.images[rows])).to(device)
            goals = class_ids[rows].to(device)
            if threat:
                images = _attacked(network.eval(), images, goals, threat, min(1, spent / RAMP))
            optimiser.zero_grad()
            F.cross_entropy(network.train()(images), goals).backward()
            optimiser.step()
            while schedule.last_epoch <= min(round(spent * SCHEDULE_STEPS), SCHEDULE_STEPS - 1):
                schedule.step()
    return network.eval().requires_grad_(False)


def _shifted(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    windows = F.pad(images, (SHIFT,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * SHIFT + 1, (2, count))
    return windows[torch.arange(count), :, top, left]


def _attacked(
    network: nn.Module, images: Tensor, class_ids: Tensor, threat: Threat, share: float
) -> Tensor:
    def margins(points: Tensor) -> Tensor:
        return over_best_other(network(points.view(images.shape)), class_ids)

    norm, margin = NORMS[threat.norm](Shape(*images.shape[1:])), partial(differentiate, margins)
    with torch.no_grad():
        walked = pgd(margin, images.flatten(1), norm, share * threat.epsilon, ATTACK_STEPS)
    return walked.last.view(images.shape)
