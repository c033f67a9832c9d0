"""The models that one would use instead of ours."""

import itertools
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

NAMES = ("cnn", "adversarial-cnn", "nearest-neighbour")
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


def small_cnn(data: Split, seed: int, updates: int = 1500) -> nn.Module:
    """What one would try first on a small folder: three blocks, on batches of 32."""
    torch.manual_seed(seed)
    (classes, class_ids), (channels, height, width) = find_classes(data.labels), data.shape
    network = nn.Sequential()
    for inputs, outputs in itertools.pairwise((channels, 16, 32, 64)):
        block = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
        network.extend([*block, nn.MaxPool2d(2)])
    features = 64 * (height // 8) * (width // 8)
    network.extend([nn.Flatten(), nn.Dropout(0.3), nn.Linear(features, len(classes))])
    network.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=updates)
    for _ in range(updates):
        rows, corners = torch.randint(len(data), (32,)), torch.randint(5, (2, 32))
        padded = F.pad(to_unit(data.images[rows]), (2, 2, 2, 2), mode="replicate")
        shifted = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(32), :, *corners]
        optimiser.zero_grad()
        logits = network(shifted)
        F.cross_entropy(logits, class_ids[rows]).backward()
        optimiser.step()
        schedule.step()
    return network.eval().requires_grad_(False)


class Standardise(nn.Module):
    """Takes out each image's mean colour and, short of amplifying noise, its contrast."""

    def forward(self, images: Tensor) -> Tensor:
        centred = images - images.mean((2, 3), keepdim=True)
        return centred / (centred.square().mean((1, 2, 3), keepdim=True) + 0.05**2).sqrt()


class NearestNeighbour(nn.Module):
    """A class's logit is minus the squared distance to its nearest training image."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.members = [images[labels == label].flatten(1) for label in labels.unique()]
        self.lengths = [members.square().sum(1) for members in self.members]

    def forward(self, images: Tensor) -> Tensor:
        images = images.flatten(1)
        nearest = [
            members[torch.addmm(lengths, images.detach(), members.T, alpha=-2).argmin(1)]
            for members, lengths in zip(self.members, self.lengths, strict=True)
        ]
        return -(images[:, None] - torch.stack(nearest, dim=1)).square().sum(2)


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
    classes, class_ids = find_classes(data.labels)
    if name == "nearest-neighbour":
        return NearestNeighbour(to_unit(data.images), class_ids)
    recipe = minutes, radius * (name == "adversarial-cnn"), steps

    def save(path: Path) -> None:
        weights = train(data, *recipe).state_dict()
        safetensors.torch.save_file({k: v.contiguous() for k, v in weights.items()}, path)

    path, _ = cached(name, (data.digest(), recipe, Path(__file__).read_bytes()), save)
    network = cnn(data.shape, len(classes))
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval().requires_grad_(False)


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
