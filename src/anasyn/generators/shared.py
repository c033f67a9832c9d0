"""One decoder and one latent space for all classes, under a mixture prior (thesis 3.1 and 3.2)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.data.images import Shape
from anasyn.generators.decoders import Decode, Drawn
from anasyn.generators.generator import Generator
from anasyn.generators.priors import Cost, Discriminator, FittedPrior, Penalty
from anasyn.seeds import stream
from anasyn.specs import NetworkSpec
from anasyn.tensors import dot

REPULSION_STEPS = 100
REPULSION_SHARPNESS = 20
"""A mean is pushed mostly by the others within a twentieth of its nearest one's distance."""


class SharedGenerator(Generator):
    """p(z | y) is a unit Gaussian about the class's mean, and z belongs to the nearest mean.

    A group here is only a frame of reference: its latents are measured from its class's mean. The
    decoder sees z itself, so a descent is free to end in another class's region.
    """

    PLACEMENT_WEIGHT = 10.0
    """Of the thesis's discriminative loss, whose logits are log p(z | y), in nats."""

    means: Tensor

    def __init__(
        self, spec: NetworkSpec, classes: int, shape: Shape, seed: int, separation: float
    ) -> None:
        spec = replace(spec, key_length=separation / math.sqrt(2))  # most keys are at right angles
        super().__init__(spec, [range(classes)], shape, seed)
        self.groups, self.group_sizes, self.separation = classes, [1] * classes, separation
        if spec.discriminator:
            rng = stream(seed, "discriminator")
            self.discriminator = Discriminator(spec, classes, spec.latent_size, rng)
        self.register_buffer("means", None if self.keys else torch.zeros(classes, self.latent_size))
        self.fitted = FittedPrior(classes, self.latent_size) if spec.two_stage else None

    @property
    def centres(self) -> Tensor:
        """The classes' means: fixed or, where there is a selector, their learned keys."""
        return F.pad(self.keys().detach(), (self.spec.latent_size, 0)) if self.keys else self.means

    def start_from(self, images: Tensor) -> None:
        super().start_from(images)
        if not self.keys:
            self.means[:] = class_means(self.groups, self.latent_size, self.separation)

    @torch.no_grad()
    def finish_from(self, by_class: Iterable[Tensor]) -> None:
        if self.fitted:
            for class_id, images in enumerate(by_class):
                points, log_deviations = self.locate(self.likelihood.targets(images))
                self.fitted.fit(class_id, points - self.centres[class_id], log_deviations)

    def start(self, features: Tensor, groups: Tensor) -> Tensor:
        """At the class's own mean, in the pose and the style that the encoder has seen."""
        means, log_deviations = self.posterior(features, groups)
        means = F.pad(means[..., : self.spec.latent_size], (0, self.selector_size))
        return torch.cat([means, log_deviations], dim=-1).float()

    def encoder_starts(self, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Without a selector, the encoder's one latent is no start for a rival's region."""
        return super().encoder_starts(targets) if self.selector_size else None

    def latent_loss(self, latents: Tensor, samples: Tensor, groups: Tensor) -> Tensor | float:
        if self.selector_size:  # the selector has this loss already
            return super().latent_loss(latents, samples, groups)
        logits = self.log_likelihoods(latents + self.centres[groups, None])
        misplaced = F.cross_entropy(logits.flatten(0, 1), groups.repeat_interleave(logits.shape[1]))
        return super().latent_loss(latents, samples, groups) + self.PLACEMENT_WEIGHT * misplaced

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's z for targets (images, pixels), and its log standard deviations."""
        means, log_deviations = super().posterior(self.features(targets)[None], self._only)
        return means[0], log_deviations[0]

    def log_likelihoods(self, points: Tensor) -> Tensor:
        """log p(z | y) for each class, (..., classes)."""
        centres = self.centres
        squares = dot(points, points)[..., None] + dot(centres, centres)
        return points @ centres.T - (squares + self.latent_size * math.log(2 * math.pi)) / 2

    def posterior(self, features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        points, log_deviations = super().posterior(features, self._only)
        return points - self.centres[groups, None], log_deviations

    def decode(self, groups: Tensor) -> Decode:
        decode, origins = super().decode(self._only), self.centres[groups, None]

        def from_origins(latents: Tensor) -> Drawn:
            drawings, backward = decode((latents + origins).flatten(0, 1)[None])
            return (
                drawings.reshape(*latents.shape[:2], -1),
                lambda gradient: backward(gradient.flatten(0, 1)[None]).reshape(latents.shape),
            )

        return from_origins

    def penalty(self, groups: Tensor) -> Penalty:
        """The prior's own -log p(z | the group's class), or one of the thesis's regularisers."""
        origins, weight = self.centres[groups, None], self.prior_weight
        regulariser: Penalty
        if self.spec.regulariser != "prior":
            is_entropy = self.spec.regulariser == "entropy"
            regulariser = self._entropy if is_entropy else self._closest_discriminator
        elif self.fitted:
            regulariser, origins = self.fitted.select(groups), torch.zeros_like(origins)
        else:
            return lambda latents: (weight / 2 * dot(latents, latents), lambda: weight * latents)

        def cost(latents: Tensor) -> Cost:
            nats, gradient = regulariser(latents + origins)
            return weight * nats, lambda: weight * gradient()

        return cost

    @property
    def _only(self) -> Tensor:
        return torch.zeros(1, dtype=torch.long, device=self.noise.device)

    def _closest_discriminator(self, points: Tensor) -> Cost:
        assert self.discriminator
        closest = self.log_likelihoods(points).argmax(-1).flatten()
        gaps = points.flatten(0, 1) - self.centres[closest]
        losses, gradient = self.discriminator.select(closest)(gaps[:, None])
        return losses.view(points.shape[:2]), lambda: gradient().view(points.shape)

    def _entropy(self, points: Tensor) -> Cost:
        """Of p(y | z), with the weight that the discriminator's loss has."""
        logs = self.log_likelihoods(points).log_softmax(-1)
        entropy, weight = -dot(logs.exp(), logs), self.spec.discriminator_weight

        def gradient() -> Tensor:
            return -weight * (logs.exp() * (logs + entropy[..., None])) @ self.centres

        return weight * entropy, gradient


def class_means(classes: int, dimensions: int, separation: float) -> Tensor:
    """The thesis's simplex or, with more classes than dimensions, a spherical code."""
    if classes <= dimensions:
        simplex = F.pad(torch.eye(classes) - 1 / classes, (0, dimensions - classes))
        return simplex * separation / math.sqrt(2)
    if dimensions == 1:  # a sphere of two points
        return (torch.arange(classes)[:, None] - (classes - 1) / 2) * separation
    points = F.normalize(torch.randn(classes, dimensions, generator=stream("means")))
    for step in range(REPULSION_STEPS):
        squares = torch.cdist(points, points).square().fill_diagonal_(torch.inf)
        nearest = squares.amin(1, keepdim=True)
        push = F.normalize(points - (-REPULSION_SHARPNESS * squares / nearest).softmax(1) @ points)
        step_size = 0.5 * nearest.sqrt().mean() * (1 - step / REPULSION_STEPS)
        points = F.normalize(points + step_size * push)
    return points * separation / torch.pdist(points).min()
