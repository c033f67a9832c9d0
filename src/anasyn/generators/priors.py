"""What a latent costs: the Gaussian term of a VAE, the discriminator's loss of an AAE, or both."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.generators.layers import Affine, StackedLinear, silu_backward
from anasyn.specs import NetworkSpec

Cost = tuple[Tensor, Callable[[], Tensor]]
"""Of latents (tiles, rows, latent): a value (tiles, rows), and its backward pass."""
Penalty = Callable[[Tensor], Cost]


def gaussian_divergence(means: Tensor, log_deviations: Tensor) -> Tensor:
    """KL divergence from a diagonal Gaussian to the standard one."""
    return ((means.square() + (2 * log_deviations).exp() - 1) / 2 - log_deviations).sum(-1)


class FittedPrior(nn.Module):
    """The second stage of a two-stage VAE (Dai and Wipf 2019): a model of the first's latents.

    Ours is linear, one for each class. Its optimum is then the Gaussian of those latents.
    """

    centres: Tensor
    whitenings: Tensor
    """(classes, latent, latent): they turn a class's latents into standard ones."""

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(classes, 1, size))
        self.register_buffer("whitenings", torch.eye(size).repeat(classes, 1, 1))

    def fit(self, class_id: int, means: Tensor, log_deviations: Tensor) -> None:
        """To a class's posteriors (images, latent). The first prior counts as one image for each
        dimension, so a class with few images keeps close to it.
        """
        count, size = means.shape
        self.centres[class_id] = means.sum(0) / (count + size)
        gaps = means - self.centres[class_id]
        scatter = gaps.T @ gaps + ((2 * log_deviations).exp().sum(0) + size).diag()
        self.whitenings[class_id] = torch.linalg.cholesky((scatter / (count + size)).inverse())

    def select(self, groups: Tensor) -> Penalty:
        """-log p(z | y), less the lowest that it can be in any class."""
        volumes = -self.whitenings.diagonal(dim1=1, dim2=2).log().sum(1)
        offsets = (volumes - volumes.min())[groups, None]
        centres, whitenings = self.centres[groups], self.whitenings[groups]

        def penalty(latents: Tensor) -> Cost:
            standard = (latents - centres) @ whitenings
            return standard.square().sum(-1) / 2 + offsets, lambda: standard @ whitenings.mT

        return penalty


class Discriminator(nn.Module):
    """Tells the prior's samples from the encoder's (Makhzani et al. 2015).

    A shared discriminator still learns the group through its biases. Otherwise it could only make
    the *mixture* of all groups look like the prior, and each group's bank would be mostly junk.
    It does not see a latent's selector, which gathers at a few classes' keys.
    """

    def __init__(
        self, spec: NetworkSpec, groups: int, latent_size: int, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.weight, width = spec.discriminator_weight, spec.discriminator_width
        self.latent_size = latent_size
        self.first, self.second, self.last = (
            StackedLinear(groups, inputs, outputs, rng, shared=spec.shared_discriminator)
            for inputs, outputs in ((latent_size, width), (width, width), (width, 1))
        )

    def loss(self, samples: Tensor, encoded: Tensor, groups: Tensor) -> Tensor:
        """The discriminator's own loss, on the prior's samples and the encoder's."""
        first, second, last = self._layers(groups)
        latents = torch.cat([samples, encoded.detach()], dim=1)[..., : self.latent_size]
        real, fake = last(F.silu(second(F.silu(first(latents))))).chunk(2, dim=1)
        return (F.softplus(-real) + F.softplus(fake)).mean()

    def select(self, groups: Tensor) -> Penalty:
        """-log P(the latent came from the prior). No gradient reaches the discriminator."""
        first, second, last = (layer.detach() for layer in self._layers(groups))

        def penalty(latents: Tensor) -> Cost:
            lower = first(latents[..., : self.latent_size])
            upper = second(F.silu(lower))
            fake_logits = -last(F.silu(upper))

            def gradient() -> Tensor:
                slope = silu_backward(last.backward(-self.weight * fake_logits.sigmoid()), upper)
                slope = first.backward(silu_backward(second.backward(slope), lower))
                return F.pad(slope, (0, latents.shape[-1] - self.latent_size))

            return self.weight * F.softplus(fake_logits).squeeze(-1), gradient

        return penalty

    def _layers(self, groups: Tensor) -> list[Affine]:
        return [layer.select(groups) for layer in (self.first, self.second, self.last)]
