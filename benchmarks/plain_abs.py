"""The plain baseline: the decoder and search of Schott et al., in ordinary autograd PyTorch.

Its time does not depend on its weights, so it is not trained. Its weights are frozen and its bank
is decoded before the clock starts, both of which favour it.
"""

import torch
from torch import Tensor, nn

CLASSES, LATENT_SIZE, BANK, STEPS = 10, 8, 8000, 50


def decoder() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride in (LATENT_SIZE, 32, 4, 1), (32, 16, 5, 2), (16, 16, 5, 2):
        layers += [
            nn.ConvTranspose2d(inputs, outputs, kernel, stride),
            nn.BatchNorm2d(outputs),
            nn.ELU(),
        ]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 1, 4), nn.Sigmoid(), nn.Flatten())


class PlainABS:
    def __init__(self, device: str) -> None:
        self.decoders = [decoder().to(device).eval().requires_grad_(False) for _ in range(CLASSES)]
        self.latents = torch.randn(BANK, LATENT_SIZE, 1, 1, device=device)
        self.banks = [
            torch.cat([d(part) for part in self.latents.split(500)]) for d in self.decoders
        ]
        self.offsets = [bank.square().sum(1) + _prior(self.latents) for bank in self.banks]

    def predict(self, images: Tensor) -> Tensor:
        images, energies = images.flatten(1), []
        for decode, bank, offsets in zip(self.decoders, self.banks, self.offsets, strict=True):
            latents = self.latents[(offsets - 2 * images @ bank.T).argmin(1)].requires_grad_()
            optimiser = torch.optim.Adam([latents], lr=0.05)
            for _ in range(STEPS):
                optimiser.zero_grad()
                energy = (decode(latents) - images).square().sum(1) + _prior(latents)
                energy.sum().backward()
                optimiser.step()
                with torch.no_grad():
                    latents.clamp_(-5, 5)
            energies.append(energy.detach())
        return torch.stack(energies, dim=1).argmin(1)


def _prior(latents: Tensor) -> Tensor:
    return latents.flatten(1).square().sum(1) / 2
