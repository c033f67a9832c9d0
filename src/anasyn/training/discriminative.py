"""The discriminative loss: on its own images, a group's searched energy must beat its rivals'."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.grouping.groups import Grouping
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, pgd
from anasyn.search.searcher import Searcher
from anasyn.search.tiles import Pairs
from anasyn.specs import TrainingSpec
from anasyn.training.defaults import training_threat, within

Chosen = tuple[Tensor, Pairs, Tensor]
"""The rows of a batch's hard images, their pairs with their own groups first, and those states."""


class DiscriminativeLoss:
    """At a latent that minimises the energy, the gradient through the search is zero, so the search
    itself runs without gradients.

    Weights and temperature are shares of the batch's mean redrawing error, and so fit any data.
    """

    CLEAN_WEIGHT, ATTACK_WEIGHT = 0.6, 4.0
    """The bounded loss on adversarial examples has the smaller slope."""
    TEMPERATURE, ATTACKED_TEMPERATURE = 0.1, 0.05
    """A margin of a few of these no longer counts. Under attack, most margins are small."""
    HARD_SHARE = 0.4
    """The least share of a batch, that with the smallest rough margins, which is searched."""
    REACH = 2.0
    """Times the share that the last attack broke. The search must reach past the images that are
    always broken, to those that training can still save."""

    def __init__(self, searcher: Searcher, spec: TrainingSpec, grouping: Grouping) -> None:
        self.searcher, self.generator = searcher, searcher.generator
        self.spec, self.grouping, self.threat = spec, grouping, training_threat(spec)
        self.temperature = self.ATTACKED_TEMPERATURE if self.threat else self.TEMPERATURE
        self.share = self.HARD_SHARE

    def __call__(
        self, images: Tensor, targets: Tensor, features: Tensor, owners: Tensor, error: Tensor
    ) -> Tensor:
        """In units of energy. `features` are the encoder's, and `owners` the images' groups."""
        temperature = self.temperature * error
        contenders = self.grouping.contenders(owners.cpu()).to(images.device)
        if self.searcher.nominates:
            hard, pairs, states = self._by_encoder(targets, contenders, features)
        else:
            hard, pairs, states = self._by_bank(targets, contenders)
        margins = self._margins(targets[hard], pairs, states, temperature)
        loss = self.CLEAN_WEIGHT * F.softplus(-margins).mean()
        if self.threat:
            targets, states = self._attacked(images[hard], pairs, states, temperature)
            # A bounded loss: many of these examples are lost for good, and chasing them costs more
            # robustness on the rest than it gains.
            lost = torch.sigmoid(-self._margins(targets, pairs, states, temperature))
            lost = lost.sum() / len(images)
            self.share = within(self.HARD_SHARE, self.REACH * float(lost.detach()), 1.0)
            loss = loss + self.ATTACK_WEIGHT * lost
        return error * loss

    def _hardest(self, energies: Tensor) -> tuple[Tensor, Tensor]:
        """From rough energies (images, contenders), in which an image's own group comes first:
        the hard images (hard, 1), and the places of their own groups and nearest rivals.
        """
        count = min(self.spec.rivals, energies.shape[1] - 1)
        nearest, places = energies[:, 1:].topk(count, largest=False)
        margins = nearest[:, 0] - energies[:, 0]
        hard = margins.topk(math.ceil(self.share * len(margins)), largest=False).indices
        return hard[:, None], F.pad(places[hard] + 1, (1, 0))

    @torch.no_grad()
    def _by_bank(self, targets: Tensor, contenders: Tensor) -> Chosen:
        energies, starts = self.searcher.look_up_among(targets, contenders)
        chosen = self._hardest(energies)
        hard, pairs = chosen[0][:, 0], Pairs.of(contenders[chosen])
        _, states = self.searcher.descend(targets[hard], pairs, starts[chosen].flatten(0, 1))
        return hard, pairs, states

    @torch.no_grad()
    def _by_encoder(self, targets: Tensor, contenders: Tensor, features: Tensor) -> Chosen:
        """Among many classes, training's small bank finds neither near rivals nor their poses."""
        logits, spec = self.generator.class_logits(features), self.searcher.spec
        if contenders.shape[1] == logits.shape[1]:  # each group is one class
            scores = logits.gather(1, contenders)
        else:
            members = self.grouping.membership[contenders.cpu()].to(logits.device)
            scores = logits[:, None].where(members, -torch.inf).amax(2)
        chosen = self._hardest(-scores)
        hard, pairs = chosen[0][:, 0], Pairs.of(contenders[chosen])
        starts = self.generator.start(features[hard][pairs.images, None], pairs.groups)
        starts = starts[:, 0, : self.searcher.state_size]
        _, states = self.searcher.descend(targets[hard], pairs, starts, warm_steps=spec.steps)
        return hard, pairs, states

    def _margins(self, targets: Tensor, pairs: Pairs, states: Tensor, unit: Tensor) -> Tensor:
        """Of each image's first pair, over a soft minimum of its others."""
        logits = -self.searcher.score(targets, pairs, states)[0].view(len(targets), -1) / unit
        return logits[:, 0] - logits[:, 1:].logsumexp(1)

    @torch.no_grad()
    def _attacked(
        self, images: Tensor, pairs: Pairs, states: Tensor, unit: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets of adversarial examples, and the states that the search follows them to."""
        assert self.threat
        descend, targets_of = self.searcher.descend, self.generator.likelihood.targets

        def margin(points: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal states
            if points is not images:  # or the next step would aim at drawings that have moved on
                _, states = descend(targets_of(points), pairs, states, warm_steps=1)
            return differentiate(
                lambda x: self._margins(targets_of(x), pairs, states, unit), points
            )

        norm, radius = NORMS[self.threat.norm](self.generator.shape), self.threat.epsilon
        targets = targets_of(pgd(margin, images, norm, radius, self.spec.attack_steps).last)
        return targets, descend(targets, pairs, states, warm_steps=self.searcher.spec.steps)[1]
