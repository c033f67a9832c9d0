"""What every decision over searched energies answers for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anasyn.generators.generator import Generator
from anasyn.grouping.groups import Grouping
from anasyn.grouping.trees import Node
from anasyn.search.envelope import with_gradient
from anasyn.search.searcher import Found, Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import Blueprint, NetworkSpec

AttackLoss = Callable[[Searcher, Tensor, Tensor, Tensor], Tensor]
"""From targets, their classes and a rival for each, to a differentiable margin."""


class Decision(nn.Module):
    """The defaults are those of one group per class, all of which are searched."""

    shows_contests = False
    """Whether each adjacent pair of groups is a contest that an explanation should show."""
    class_groups: Tensor
    """(classes, count): the groups whose mean drawing stands for each class."""
    scales: Tensor | None
    """(classes,): a factor on each class's energy, if the decision has any."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.classes = len(blueprint.classes)
        self.members: Sequence[Sequence[int]] = [[own] for own in range(self.classes)]
        """Each group's classes."""
        self.nat = blueprint.spec(NetworkSpec).prior_weight
        """The energy of one nat."""
        self.nodes: list[Node] = []
        self.estimates_radius = True
        """Whether an answer stands for as long as its group wins each contest that it is in."""
        self.register_buffer("scales", None)
        self._table("class_groups", torch.arange(self.classes)[:, None])

    @property
    def groups(self) -> int:
        return len(self.members)

    @functools.cached_property
    def grouping(self) -> Grouping:
        """Made on demand: it can grow with the square of the classes."""
        return Grouping.flat(self.classes)

    def make_generator(self, blueprint: Blueprint, seed: int) -> Generator:
        """Untrained, with the capacity that each group needs."""
        return Generator(blueprint.spec(NetworkSpec), self.members, blueprint.shape, seed)

    @property
    def searches_per_image(self) -> int:
        """Roughly."""
        return self.groups

    def search(self, searcher: Searcher, targets: Tensor) -> Found:
        """Run the searches that `decide` needs. It is called without gradients."""
        groups = torch.arange(self.groups, device=targets.device)
        return searcher.search(targets, Pairs.of(groups.expand(len(targets), -1)))

    def answers(self, searcher: Searcher, targets: Tensor) -> Tensor:
        """What `search` and `decide` would answer. It is called without gradients."""
        found = self.search(searcher, targets)
        return self.decide(found.energies, found.searched).argmin(1)

    def decide(self, energies: Tensor, searched: Tensor) -> Tensor:
        """From (images, groups) to the classes' energies, whose argmin is the answer."""
        return self.drawing_energies(energies)

    def drawing_energies(self, energies: Tensor) -> Tensor:
        """(images, classes): the energy of the drawing that stands for each class."""
        return energies[:, self.class_groups].mean(2)

    def margin_weights(self, class_ids: Tensor, rivals: Tensor) -> Tensor:
        """(images, groups): weights on the energies that sum to a class's margin over a rival."""
        return self.drawing_weights(rivals) - self.drawing_weights(class_ids)

    def drawing_weights(self, class_ids: Tensor) -> Tensor:
        """(images, groups): each group's share in the drawing that stands for a class."""
        groups = self.class_groups[class_ids]
        weights = torch.zeros(len(groups), self.groups, device=groups.device)
        return weights.scatter(1, groups, 1 / groups.shape[1])

    def margin(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor, unrolled: bool
    ) -> tuple[Tensor, Found]:
        """Each class's margin over its rival, from only the searches that decide between them.

        With `unrolled`, the gradient runs through every step of the descent.
        """
        weights = self.margin_weights(class_ids, rivals)
        with torch.set_grad_enabled(unrolled):
            found = searcher.search(targets, Pairs.where(weights))
        energies = found.energies if unrolled else with_gradient(searcher, targets, found)
        return (weights * energies).sum(1), found

    def rival_scores(self, logits: Tensor, class_ids: Tensor, count: int) -> tuple[Tensor, int]:
        """Scores, highest for the rivals that an attack should aim at, and how many it needs."""
        return logits, count

    def search_attack_losses(self, searcher: Searcher) -> dict[str, AttackLoss]:
        """By name, margins whose fall misleads the search, rather than the decoders."""
        return {"encoder pgd": _encoder_margin} if searcher.nominates else {}

    def wider_search(self, factor: int) -> dict[str, Any]:
        """Changes to the settings under which more groups are searched."""
        return {}

    def _table(self, name: str, table: Tensor) -> None:
        """A tensor that follows the model's device, and is not saved."""
        self.register_buffer(name, table, persistent=False)


class Shortlisting(Decision):
    """One group per class, of which only those that the bank ranks best are searched."""

    def __init__(self, blueprint: Blueprint, places: int, factor: float = math.inf) -> None:
        """The shortlist has at most `places` classes, all within `factor` of the best energy."""
        super().__init__(blueprint)
        self.places, self.factor = places, factor
        self.drops_classes = places < self.classes or factor < math.inf

    @property
    def searches_per_image(self) -> int:
        return min(self.places, self.classes) if self.factor == math.inf else 2

    def margin(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor, unrolled: bool
    ) -> tuple[Tensor, Found]:
        """A rival must also get on to the shortlist, so the margin is its highest hurdle."""
        margins, found = super().margin(searcher, targets, class_ids, rivals, unrolled)
        if not self.drops_classes:
            return margins, found
        hurdles = torch.stack([margins, *self._hurdles(searcher, targets, class_ids, rivals)])
        # Where two are within a nat or so, the gradient serves both.
        blend = (hurdles.detach() / self.nat).softmax(0)
        return hurdles.detach().amax(0) + (blend * (hurdles - hurdles.detach())).sum(0), found

    def search_attack_losses(self, searcher: Searcher) -> dict[str, AttackLoss]:
        def room(searcher: Searcher, targets: Tensor, class_ids: Tensor, _: Tensor) -> Tensor:
            return -self._excess(searcher, targets, class_ids)

        losses = super().search_attack_losses(searcher)
        return losses | {"shortlist pgd": room} if self.drops_classes else losses

    def _hurdles(
        self, searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor
    ) -> list[Tensor]:
        return [self._excess(searcher, targets, rivals)]

    def _excess(self, searcher: Searcher, targets: Tensor, class_ids: Tensor) -> Tensor:
        """By how much each class's bank energy is too high for the shortlist."""
        found = searcher.look_up(targets)
        energies = self.drawing_energies(with_gradient(searcher, targets, found))
        others = energies.scatter(1, class_ids[:, None], torch.inf)
        best = others.topk(min(self.places, self.classes), largest=False).values
        bar = best[:, -1]
        if self.factor < math.inf:
            bar = bar.minimum(self.factor * best[:, 0])
        return energies.gather(1, class_ids[:, None])[:, 0] - bar


def _encoder_margin(
    searcher: Searcher, targets: Tensor, class_ids: Tensor, rivals: Tensor
) -> Tensor:
    """Of each class in the encoder's own guess, over all others, since several are nominated."""
    logits = searcher.generator.class_logits(searcher.generator.features(targets))
    return logits.gather(1, class_ids[:, None])[:, 0] - logits.logsumexp(1)
