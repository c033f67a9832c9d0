"""The loss on which a lens and its charts train together."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize

from anasyn.generators.charts import Solved, select
from anasyn.pipelines.atlas import TrainedLensAtlas
from anasyn.robustness.norms import NORMS
from anasyn.robustness.pgd import differentiate, over_best_other, pgd
from anasyn.specs import TrainingSpec
from anasyn.training.batches import Sampler, varied
from anasyn.training.chart_objective import ChartObjective
from anasyn.training.defaults import training_threat
from anasyn.training.strangers import doodles, noise_images, overturned


class Aim(NamedTuple):
    """How to train for a radius."""

    overshoot: float
    """The goal over the radius: the loss is soft, and new images have smaller radii than known."""
    clean_weight: float
    """On a count of the wrong answers. Without it, an image that cannot be proved is given up."""


class RadiusObjective(ChartObjective):
    """A soft count of the images whose radius, to any rival chart, falls short of a goal.

    With a `radius`, that is the goal. With none, the goal is a share of the batch's mean, in angles
    behind the lens, which asks for accuracy alone. `radius_weight` then rewards the lens for
    keeping lengths, which turns those angles into radii in pixels. With a threat, the
    images are first moved by one step of PGD.

    With neither, each class must also draw its images closely, and better than any class draws
    made-up strangers. That tells new classes from known ones, and costs a quarter of the radii.
    """

    GOAL_SHARE = 0.7
    LINEAR_AIM, CONVOLVED_AIM = Aim(1.4, 0.5), Aim(1.8, 0.25)
    """Convolutions are quick to buy accuracy with their radii, and must be held to the goal."""
    CLEAN_SHARPNESS = 2.0
    """Wrong answers are counted this many times as sharply as short radii."""
    SOFTNESS = 0.25
    """As a share of the goal."""
    RAMP = 0.4
    """The share of training over which the goal rises. Set at once, it stalls the lens."""
    MAX_LOSS, MAX_TEXTURE_LOSS = 3.3, 20.0
    """Where an image's loss levels off, so that hopeless and mislabelled ones stop pulling. Faint
    textures start out looking hopeless, and need longer."""
    MAX_CLASS_LOSS = 16.0
    """Over the number of classes, a floor under those: it must not pay to give up one of two."""
    NOISE_WEIGHT = 0.2
    """On the share of noise that any chart draws. Without it, a lens makes noise look known."""
    MISFIT_WEIGHT = 2.0
    """On the share of an image that its own class does not draw."""
    STRANGER_WEIGHT, STRANGER_SOFTNESS = 2.0, 0.1
    """On a soft count of the pairs in which a stranger is drawn better than an ordinary image."""

    def __init__(self, atlas: TrainedLensAtlas, spec: TrainingSpec, sampler: Sampler) -> None:
        self.atlas, self.lens, self.spec, self.sampler = atlas, atlas.lens, spec, sampler
        self.threat = training_threat(spec)

    def __call__(self, progress: float, rng: torch.Generator) -> Iterator[Tensor]:
        for update in itertools.count():
            _, tiles, owners = self.sampler.draw(rng)
            images = varied(tiles.flatten(0, 1), self.spec, rng, whole_pixels=self.lens.averages)
            class_ids = owners.flatten().to(images.device)
            ramp = min(1.0, (progress + update / self.spec.updates) / self.RAMP)
            strangers = self._strangers(images, rng)
            charts = self.atlas.charts.solve(torch.float32)
            with parametrize.cached():
                images = self._attacked(charts, images, class_ids, ramp)
                points = self.lens(torch.cat([images, *strangers]))
            points, *strangers = points.split([len(images), *map(len, strangers)])
            noise, *others = (_drawn_shares(charts.frames, some).amax(0) for some in strangers)
            loss = self._loss(charts, images, points, class_ids, ramp)
            if others:
                loss = loss + ramp * self._novelty_loss(charts, points, class_ids, others)
            yield loss + self.NOISE_WEIGHT * noise.mean()

    def _strangers(self, images: Tensor, rng: torch.Generator) -> list[Tensor]:
        """Flat images of each kind, with noise first."""
        shape = self.lens.shape
        kinds = [noise_images(shape, rng)]
        if not (self.spec.radius or self.threat):
            kinds += [doodles(shape, rng), overturned(images.view(-1, *shape), rng)]
        return [kind.flatten(1).to(images.device) for kind in kinds]

    def _novelty_loss(
        self, charts: Solved, points: Tensor, class_ids: Tensor, strangers: list[Tensor]
    ) -> Tensor:
        """`strangers` has, for each kind, the shares that their best charts draw."""
        own = (_drawn_shares(charts.frames, points) * charts.belong_to(class_ids)).amax(0)
        gaps = ((drawn[:, None] - own) / self.STRANGER_SOFTNESS for drawn in strangers)
        outdrawn = torch.stack([some.sigmoid().mean() for some in gaps]).mean()
        return self.MISFIT_WEIGHT * (1 - own).mean() + self.STRANGER_WEIGHT * outdrawn

    def _attacked(self, charts: Solved, images: Tensor, class_ids: Tensor, ramp: float) -> Tensor:
        def margins(images: Tensor) -> Tensor:
            scores = charts.class_scores(F.normalize(self.lens(images)))
            return over_best_other(-scores, class_ids)

        if self.threat is None:
            return images
        margin, norm = partial(differentiate, margins), NORMS[self.threat.norm](self.lens.shape)
        return pgd(margin, images, norm, ramp * self.threat.epsilon, steps=1).last

    def _loss(
        self, charts: Solved, images: Tensor, points: Tensor, class_ids: Tensor, ramp: float
    ) -> Tensor:
        radii, allies = _signed_radii(charts, points, class_ids)
        most = self.MAX_TEXTURE_LOSS if self.lens.averages else self.MAX_LOSS
        levelling = ramp / max(most, self.MAX_CLASS_LOSS / len(self.atlas.blueprint.classes)) + 1e-3

        def soft_count(shortfalls: Tensor) -> Tensor:
            # The clamp keeps denormal numbers, which are very slow, out of the backward pass.
            logits = (shortfalls / self.SOFTNESS).clamp(min=-30).masked_fill(allies, -torch.inf)
            return -torch.expm1(-levelling * F.softplus(logits.logsumexp(1))).mean() / levelling

        def typical(radii: Tensor) -> Tensor:
            return radii.masked_fill(allies, torch.inf).amin(1).abs().mean() + 1e-12

        if self.spec.radius:
            # Dim images cannot reach the goal, and must not take over. They can still be right.
            aim = self.CONVOLVED_AIM if self.lens.layers else self.LINEAR_AIM
            contrasts = _relative(self.lens.contrasts(images))
            shares = radii / (aim.overshoot * self.spec.radius * (0.2 + 0.8 * ramp))
            wrong = soft_count(-self.CLEAN_SHARPNESS * shares / contrasts)
            return soft_count(1 - shares / contrasts.sqrt()) + aim.clean_weight * wrong
        angles = radii / _relative(points.norm(dim=1))
        reward = self.spec.radius_weight * (typical(radii) / typical(angles)).log()
        return soft_count(self.GOAL_SHARE * ramp - angles / typical(angles).detach()) - reward


def _drawn_shares(frames: Tensor, points: Tensor) -> Tensor:
    """(charts, points): the share of a point's squared length that lies along a chart."""
    along = frames.flatten(0, 1) @ F.normalize(points).T
    return along.view(*frames.shape[:2], -1).square().sum(1)


def _signed_radii(charts: Solved, points: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
    """(images, charts): about the plain radius, but negative for a lost margin; and the own charts.

    This is `bounds.margins_of` for charts through zero, in a form that can be differentiated.
    """
    frames = charts.frames  # (charts, rank, dimensions)
    along = (frames.flatten(0, 1) @ points.T).view(*frames.shape[:2], -1)  # (charts, rank, images)
    scores = -along.square().sum(1)
    allies = charts.belong_to(class_ids)
    best, own = scores.masked_fill(~allies, torch.inf).min(0)
    ours = select(frames, own)
    drawings = ((ours * points[:, None]).sum(2, keepdim=True) * ours).sum(1)
    across = (frames.flatten(0, 1) @ drawings.T).view_as(along)
    framed = across - frames @ frames.mT @ along
    slopes = (drawings.square().sum(1) - ((across + framed) * along).sum(1)).clamp(min=1e-12)
    # The root of f - 2 |D| r - k r^2, where k is the share of D that lies along the rival chart.
    margins, curvatures = scores - best, (framed.square().sum(1) / slopes).clamp(max=1).detach()
    radii = margins / (slopes.sqrt() + (slopes + curvatures * margins.clamp(min=0)).sqrt())
    return radii.T, allies.T


def _relative(lengths: Tensor) -> Tensor:
    """(images, 1), with a mean of 1. None is under about a twentieth."""
    lengths = lengths + 0.05 * lengths.mean() + 1e-12
    return (lengths / lengths.mean().detach())[:, None]
