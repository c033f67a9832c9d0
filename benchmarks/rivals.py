"""The rivals of the long benchmarks, beside those that `compare` has."""

import math
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape, to_unit
from anasyn.data.labels import find_classes
from anasyn.data.splits import Split
from anasyn.training.batches import augment
from anasyn.training.defaults import augmentation
from benchmarks.common import cached

NAMES = ("cnn", "adversarial-cnn")
BATCH = 128
ATTACK_STEPS = 10


def cnn(shape: Shape, classes: int) -> nn.Module:
    """Strided, so that ten attack steps per update still leave time for many epochs."""
    cells = (math.ceil(shape.height / 2) // 2) * (math.ceil(shape.width / 2) // 2)
    network = nn.Sequential(
        nn.Conv2d(shape.channels, 32, 5, stride=2, padding=2),
        nn.SiLU(),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(64 * cells, 256),
        nn.SiLU(),
        nn.Linear(256, classes),
    )
    if shape.channels > 1:  # without it, photographs of all exposures train far more slowly
        network.insert(0, Standardise())
    return network.to(memory_format=torch.channels_last)


class Standardise(nn.Module):
    """Takes out each image's mean colour and, short of amplifying noise, its contrast."""

    def forward(self, images: Tensor) -> Tensor:
        centred = images - images.mean((2, 3), keepdim=True)
        return centred / (centred.square().mean((1, 2, 3), keepdim=True) + 0.05**2).sqrt()


def trades(path: Path) -> nn.Module:
    """The MNIST network of Zhang et al. (2019), from an npz of its arrays in layer order."""
    layers: list[nn.Module] = []
    for inputs, width in (1, 32), (32, 64):
        layers += [nn.Conv2d(inputs, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(200, 10))
    arrays = map(torch.from_numpy, np.load(path).values())
    network.load_state_dict(dict(zip(network.state_dict(), arrays, strict=True)))
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def load(
    name: str, data: Split, minutes: float, radius: float = 2.0, steps: int = ATTACK_STEPS
) -> nn.Module:
    """A rival, whose logits follow the sorted classes. `radius` is the adversarial CNN's."""
    classes, _ = find_classes(data.labels)
    recipe = minutes, radius * (name == "adversarial-cnn"), steps

    def save(path: Path) -> None:
        weights = train(data, *recipe).state_dict()
        safetensors.torch.save_file({k: v.contiguous() for k, v in weights.items()}, path)

    path, _ = cached(name, (data.digest(), recipe, Path(__file__).read_bytes()), save)
    network = cnn(data.shape, len(classes))
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval().requires_grad_(False)


def largest_logits(network: nn.Module, images: Tensor) -> np.ndarray:
    return torch.cat([network(to_unit(some)).amax(1) for some in images.split(500)]).numpy()


def plain_pgd(
    network: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int
) -> Tensor:
    """L2 PGD on cross-entropy with a fixed step (Madry et al. 2018)."""
    points = images
    for _ in range(steps):
        points = points.detach().requires_grad_()
        loss = F.cross_entropy(network(points), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, points)
        points = points.detach()
        gradient *= torch.where(gradient > 0, points < 1, points > 0)
        step = 2.5 * radius / steps * F.normalize(gradient, dim=(1, 2, 3), eps=1e-30)
        points = images + ((points + step).clamp(0, 1) - images).renorm(2, 0, radius)
    return points.clamp(0, 1)


def train(data: Split, minutes: float, radius: float = 0, steps: int = ATTACK_STEPS) -> nn.Module:
    """Train for a fixed time, with our own models' augmentation, and L2 PGD if `radius` is set."""
    torch.manual_seed(0)
    classes, class_ids = find_classes(data.labels)
    network = cnn(data.shape, len(classes))
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    strength, started = augmentation(len(data), len(classes)), time.perf_counter()
    while (done := (time.perf_counter() - started) / (60 * minutes)) < 1:
        optimiser.param_groups[0]["lr"] = 2e-3 * min(done / 0.03, 1, (1 - done) / 0.6)
        rows = torch.randint(len(data), (BATCH,))
        batch = augment(to_unit(data.images[rows]), strength, torch.default_generator)
        if radius:
            batch = plain_pgd(network, batch, class_ids[rows], radius * min(1, done / 0.1), steps)
        optimiser.zero_grad()
        F.cross_entropy(network(batch), class_ids[rows]).backward()
        optimiser.step()
    return network.eval().requires_grad_(False)
