"""What a classifier, a trainer or an attack can ask of any pipeline."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from anasyn.grouping.trees import Node
from anasyn.pipelines.explanations import Contest, Samples
from anasyn.specs import Blueprint

PairwiseMargin = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From flat images, their classes and a rival for each, to a differentiable margin in energy."""
Radii = Callable[[Tensor], Tensor]
"""From flat images to a radius for each."""


class Energies(NamedTuple):
    values: Tensor
    """(images, classes). Lower is better."""
    searches: Tensor
    """(images,): the searches that each image took."""


class Evidence(NamedTuple):
    """Why a batch of images got its answers."""

    energies: Tensor
    """(images, classes), as `forward` gives them."""
    leading: Tensor
    """(images, count): the best classes, the answer first."""
    drawing_energies: Tensor
    """(images, count)."""
    pictures: Tensor
    """(images, count, pixels)."""
    contests: list[list[Contest]]


class Pipeline(nn.Module):
    """Flat float32 images (images, pixels), at least one, to the energies of the classes.

    What only some pipelines can do returns None, or nothing, here.
    """

    values_at_once = 2_000_000
    """Bounds a batch's pixels and, loosely, its latents: memory does not grow with the input."""
    max_threshold: float
    """An energy that any image can reach without being drawn."""
    threshold: float | None = None
    """The level that a change to a pixel must cross to have any effect, if there is one."""
    certified_norms: tuple[str, ...] = ()
    searches_latents = False
    draws_each_class = False
    """Whether each class has a decoder of its own that draws plain pixels, for `linearise`."""
    nodes: Sequence[Node] = ()
    """Those of a class tree."""
    blueprint: Blueprint

    def prepare(self) -> None:
        """Work out again all that follows from the weights. Call it whenever they have changed."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Energies:
        """With the energies' gradient, if the images ask for one."""
        raise NotImplementedError

    def answers(self, images: Tensor) -> Tensor:
        """The classes of lowest energy, with no work that could not change them."""
        return self.forward(images).values.argmin(1)

    def evidence(self, images: Tensor, count: int) -> Evidence:
        raise NotImplementedError

    def samples(self, count: int) -> list[Samples]:
        raise NotImplementedError

    def margin(
        self, images: Tensor, class_ids: Tensor, rivals: Tensor, *, unrolled: bool = False
    ) -> Tensor:
        """A `PairwiseMargin`. With `unrolled`, its gradient runs through any search's steps."""
        energies: Tensor = self(images).values
        return (energies.gather(1, rivals[:, None]) - energies.gather(1, class_ids[:, None]))[:, 0]

    def rival_scores(self, logits: Tensor, class_ids: Tensor, count: int) -> tuple[Tensor, int]:
        """Scores, highest for the rivals that an attack should aim at, and how many it needs."""
        return logits, count

    def rival_pictures(
        self, images: Tensor, class_ids: Tensor, rivals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """If it searches latents: the margins, and what the rivals' side drew (images, pixels)."""
        raise NotImplementedError

    def search_attack_losses(self) -> dict[str, PairwiseMargin]:
        """By name, margins whose fall misleads the search."""
        return {}

    def larger_search(self, factor: int) -> dict[str, Any] | None:
        """Settings for a search that many times larger, unless it is exact."""
        return None

    def linearise(self, images: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's best drawing, and tangents there (images, latent, pixels) that cost 1."""
        raise NotImplementedError

    @property
    def fitted_scales(self) -> Tensor | None:
        """A factor on each class's energy, if calibration is to set one."""
        return None

    def prover(self, norm: str) -> Radii | None:
        return None

    def rejection_prover(self, surely_rejects: Callable[[Tensor, Tensor], Tensor]) -> Radii | None:
        """`surely_rejects` says which images are rejected, given bounds on their energies."""
        return None

    def radius_estimator(self) -> Radii | None:
        return None

    def exportable(self) -> nn.Module | None:
        """The same map to energies, beside proved L2 radii, with no branch on a value."""
        return None

    @property
    def batch_size(self) -> int:
        values = max(self.blueprint.shape.pixels, 8 * len(self.blueprint.classes))
        return max(1, self.values_at_once // values)
