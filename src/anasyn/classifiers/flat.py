"""ABS and E-ABS: one decoder per class, and the class with the lowest energy wins."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.base import Classifier, Energies
from anasyn.configs import SEARCH_SETTINGS, Autoencoders
from anasyn.data.images import Images, Shape
from anasyn.errors import AnasynError
from anasyn.generators.generator import Generator
from anasyn.generators.likelihoods import threshold
from anasyn.search.bank import largest_bank
from anasyn.search.searcher import Pairs, Searcher
from anasyn.tensors import dot


class Redrawn(NamedTuple):
    energies: Tensor
    """(images, count), differentiable in the images."""
    drawings: Tensor
    """(images, count, pixels)."""


class FlatClassifier(Classifier):
    """Predicts argmin_c min_z |x - G_c(z)|^2 + R(z) (Schott et al. 2018; Ju and Wagner 2020).

    A class outside the shortlist keeps the energy of its best bank entry, so it too has a finite
    logit and a gradient.
    """

    config: Autoencoders

    def __init__(self, config: Autoencoders, classes: NDArray[Any], generator: Generator) -> None:
        super().__init__(config, classes, generator.shape)
        if config.encoder and generator.encoders is None:
            raise AnasynError("This model was saved without its encoders. Use encoder=False.")
        self.searcher = Searcher(generator.eval().requires_grad_(False), config)
        self.eval()

    @classmethod
    def from_weights(
        cls, config: Any, classes: NDArray[Any], shape: Shape, weights: Mapping[str, Tensor]
    ) -> Self:
        generator = Generator(config, len(classes), shape)
        if not any(name.startswith("encoders.") for name in weights):
            generator.encoders = None
        generator.load_state_dict(weights)
        return cls(config, classes, generator)

    def weights(self) -> Mapping[str, Tensor]:
        return self.searcher.generator.state_dict()

    def with_search(self, **changes: Any) -> Self:
        """The same weights under other values of `SEARCH_SETTINGS`. The calibration is kept."""
        if unknown := changes.keys() - SEARCH_SETTINGS:
            raise AnasynError(
                f"{min(unknown)} is not a search setting. Use {', '.join(SEARCH_SETTINGS)}."
            )
        generator = copy.deepcopy(self.searcher.generator)
        model = type(self)(replace(self.config, **changes), self.classes, generator)
        model.calibration = self.calibration
        return model

    def with_larger_search(self, factor: int) -> Self:
        assert self.config.bank
        most = largest_bank(self.config, len(self.classes), self.shape)
        bank, steps = min(factor * self.config.bank, most), factor * max(1, self.config.steps)
        return self.with_search(bank=bank, steps=steps, shortlist="all")

    def energies(self, images: Tensor) -> Energies:
        images = self._prepare(images)
        shortlist, classes = self.config.shortlist, len(self.classes)
        count = classes if shortlist == "all" else min(shortlist, classes)
        energies, states = self._search(images, count)
        if images.requires_grad:
            every_class = torch.arange(classes, device=images.device).expand(len(images), -1)
            energies = _with_gradient(energies, images, self._draw(images, every_class, states))
        return Energies(energies * self._scales, torch.full((len(images),), count))

    def redraw(self, images: Tensor, classes: Tensor, *, unrolled: bool = False) -> Redrawn:
        """Search flat images against only the classes in their rows of `classes`.

        With `unrolled`, the energies' gradient runs through every step of the descent.
        """
        images, pairs = self._prepare(images), Pairs.of(classes)
        _, states = self.searcher.look_up(images)
        with torch.set_grad_enabled(unrolled):
            energies, found = self.searcher.descend(images, pairs, states[pairs])
        states[pairs] = found.detach()
        energies, drawings = energies.view(classes.shape), self._draw(images, classes, states)
        if not unrolled:
            energies = _with_gradient(energies, images, drawings)
        return Redrawn(energies * self._scales[classes], drawings)

    def estimate_radius(self, images: Images) -> NDArray[Any]:
        """For each image, an *estimate* of the L2 distance to the nearest other answer.

        It is a bound only if every search found its global optimum, which nothing guarantees. It
        searches all classes, whatever the shortlist.
        """
        if self.config.binary:
            raise AnasynError("The radius estimate does not hold for a binary model.")

        def estimate(batch: Tensor) -> tuple[Tensor]:
            if len(batch) == 0:
                return (batch.new_zeros(0),)
            batch = batch.flatten(1)
            energies, states = self._search(batch, len(self.classes))
            best, winners = energies.min(dim=1, keepdim=True)
            distance = (batch[:, None] - self._draw(batch, winners, states)).norm(dim=2)
            radii = (energies - best) / (2 * (energies.sqrt() + distance))
            return (radii.scatter(1, winners, torch.inf).amin(dim=1),)

        return self._map(estimate, images)[0].numpy()

    @property
    def _scales(self) -> Tensor:
        return torch.tensor(
            self.calibration.scales or [1.0] * len(self.classes), device=self.device
        )

    def _prepare(self, images: Tensor) -> Tensor:
        return threshold(images) if self.config.binary else images

    @torch.no_grad()
    def _search(self, images: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Every class's energy and state, after descents for the `count` that start best."""
        energies, states = self.searcher.look_up(images)
        pairs = Pairs.of((energies * self._scales).topk(count, largest=False).indices)
        energies[pairs], states[pairs] = self.searcher.descend(images, pairs, states[pairs])
        return energies, states

    @torch.no_grad()
    def _draw(self, images: Tensor, classes: Tensor, states: Tensor) -> Tensor:
        """(images, count, pixels): the drawings of `classes` (images, count), from all states."""
        pairs = Pairs.of(classes)
        return self.searcher.score(images, pairs, states[pairs])[1].view(*classes.shape, -1)


def _with_gradient(energies: Tensor, images: Tensor, drawings: Tensor) -> Tensor:
    """The same energies, differentiable in the images.

    At a minimum over z, the gradient in x is that of |x - G(z)|^2 with z held still.
    """
    slopes = 2 * (images.detach()[:, None] - drawings)
    return energies + dot(slopes, (images - images.detach())[:, None])
