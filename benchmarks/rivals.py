"""Train the rivals on MNIST: `python -m benchmarks.rivals cnn`, or `adversarial-cnn`."""

import time
from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anasyn
from anasyn.training.batches import augment
from benchmarks.common import RUNS, print_machine

BATCH = 128
ATTACK_STEPS = 10


def cnn() -> nn.Module:
    """Strided, so that ten attack steps per update still leave time for many epochs."""
    network = nn.Sequential(
        nn.Conv2d(1, 32, 5, stride=2, padding=2),
        nn.SiLU(),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 256),
        nn.SiLU(),
        nn.Linear(256, 10),
    )
    return network.to(memory_format=torch.channels_last)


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


def load(name: str) -> nn.Module:
    """A rival, or else an anasyn model."""
    if name == "nearest-neighbour":
        train = anasyn.load_data("mnist").train
        return NearestNeighbour(train.images / 255, torch.tensor(train.labels))
    if name not in ("cnn", "adversarial-cnn"):
        return anasyn.load(name)
    network = cnn()
    network.load_state_dict(safetensors.torch.load_file(RUNS / f"{name}.safetensors"))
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


def main(name: Literal["cnn", "adversarial-cnn"], minutes: float, radius: float = 2.0) -> None:
    """Train for a fixed time, with the augmentation and the validation split of our own models."""
    print_machine()
    torch.manual_seed(0)
    data = anasyn.load_data("mnist").train
    kept, held = data.hold_out(0.05, seed=0)
    images, labels = data.images / 255, torch.tensor(data.labels).long()
    network = cnn()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    started, updates = time.perf_counter(), 0
    while (done := (time.perf_counter() - started) / (60 * minutes)) < 1:
        optimiser.param_groups[0]["lr"] = 2e-3 * min(done / 0.03, 1, (1 - done) / 0.6)
        rows = kept[torch.randint(len(kept), (BATCH,))]
        batch = augment(images[rows], anasyn.EABS().augment, torch.default_generator)
        if name == "adversarial-cnn":
            batch = plain_pgd(
                network, batch, labels[rows], radius * min(1, done / 0.1), ATTACK_STEPS
            )
        optimiser.zero_grad()
        F.cross_entropy(network(batch), labels[rows]).backward()
        optimiser.step()
        updates += 1
    RUNS.mkdir(exist_ok=True)
    weights = {key: tensor.contiguous() for key, tensor in network.state_dict().items()}
    safetensors.torch.save_file(weights, RUNS / f"{name}.safetensors")
    accuracy = anasyn.evaluate(network, images[held], labels[held]).accuracy
    print(f"{name}: {updates * BATCH / len(kept):.1f} epochs, validation accuracy {accuracy:.2%}")


if __name__ == "__main__":
    cyclopts.run(main)
