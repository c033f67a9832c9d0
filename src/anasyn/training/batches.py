"""Training batches: tiles of images drawn group by group, and augmented."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn import processes
from anasyn.data.images import Selection, to_unit
from anasyn.grouping.groups import Grouping
from anasyn.specs import TrainingSpec


class Batch(NamedTuple):
    groups: Tensor
    """(tiles,)."""
    images: Tensor
    """(tiles, rows, channels, height, width)."""
    class_ids: Tensor
    """(tiles, rows)."""


class Sampler:
    """Draws a group, one of its classes, then an image: classes weigh alike whatever their size.

    A group of many classes has more to learn, and gets tiles in proportion.
    """

    MAX_TILES = 60
    """With more groups in a batch, each tile is too short for its matrix product."""

    def __init__(
        self, images: Tensor | Selection, class_ids: Tensor, grouping: Grouping, images_at_once: int
    ) -> None:
        self.images = images
        self.membership = grouping.membership.float()
        self.order = class_ids.argsort(stable=True)
        self.counts = class_ids.bincount()
        self.starts = self.counts.cumsum(0) - self.counts
        sizes = self.membership.sum(1)
        self.slots = torch.repeat_interleave((sizes / sizes.min()).round().long())
        self.tiles = min(len(self.slots), self.MAX_TILES, images_at_once // 2)
        self.rows = max(2, min(images_at_once, len(images)) // (self.tiles * processes.count()))

    def draw(self, rng: torch.Generator) -> Batch:
        groups = self.slots[
            torch.randperm(len(self.slots), generator=rng)[: self.tiles].sort().values
        ]
        classes = self.membership[groups].multinomial(self.rows, replacement=True, generator=rng)
        places = torch.randint(2**62, classes.shape, generator=rng) % self.counts[classes]
        chosen = self.order[self.starts[classes] + places]
        return Batch(groups, to_unit(self.images[chosen]), classes)


TURN = math.radians(12)
STRETCH = 0.1
SHIFT = 0.06
"""At a strength of 1, about how much handwriting varies. A shift is a share of the side."""
UNTOUCHED_SHARE = 0.25
"""Resampling blurs, so some images must stay as sharp as those that the model will meet."""


def augment(
    images: Tensor, strength: float, rng: torch.Generator, *, whole_pixels: bool = False
) -> Tensor:
    """Turn, stretch, shear and shift each image (NCHW) a little. Nothing is mirrored.

    Blur would change a texture, so with `whole_pixels` images are only shifted, by whole pixels.
    """
    if strength == 0 or len(images) == 0:
        return images
    count, _, height, width = images.shape
    amounts = (2 * torch.rand(6, count, generator=rng) - 1) * strength
    amounts *= torch.rand(count, generator=rng) > UNTOUCHED_SHARE
    amounts[:4] *= not whole_pixels
    turn, shear = TURN * amounts[0], STRETCH * amounts[1]
    across, down = (STRETCH * amounts[2:4]).exp()
    right, below = 2 * SHIFT * amounts[4:]
    aspect = height / width  # the grid spans [-1, 1] both ways
    rows = [
        [across * turn.cos(), (shear - turn.sin()) * aspect, right],
        [turn.sin() / aspect, down * turn.cos(), below],
    ]
    transforms = torch.stack([torch.stack(row, dim=1) for row in rows], dim=1).to(images.device)
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    mode = "nearest" if whole_pixels else "bilinear"
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


CLEAR_RADII = 0.3, 0.5
"""As shares of the side, the least and the most of an image's middle that clutter leaves alone."""
CLUTTER_EDGE = 0.06
"""The share of the side over which clutter fades in."""


def varied(
    images: Tensor, spec: TrainingSpec, rng: torch.Generator, *, whole_pixels: bool
) -> Tensor:
    """NCHW images with all the augmentation that a lens trains on, and flat."""
    if spec.mirror:
        chosen = torch.rand(len(images), 1, 1, 1, generator=rng) < 0.5
        images = images.flip(3).where(chosen.to(images.device), images)
    images = augment(images, spec.augment, rng, whole_pixels=whole_pixels)
    return (_cluttered(images, rng) if spec.clutter else images).flatten(1)


def _cluttered(images: Tensor, rng: torch.Generator) -> Tensor:
    """Each with the surroundings of another, brought to its own brightness."""
    others = images[torch.randperm(len(images), generator=rng)]
    ours, theirs = (some.mean((1, 2, 3), keepdim=True) for some in (images, others))
    rows, columns = ((torch.arange(n) + 0.5) / n - 0.5 for n in images.shape[2:])
    radii = torch.empty(len(images), 1, 1, 1).uniform_(*CLEAR_RADII, generator=rng)
    shares = ((rows[:, None].hypot(columns) - radii) / CLUTTER_EDGE).clamp(0, 1)
    return images.lerp((others * ours / (theirs + 1e-6)).clamp(max=1), shares.to(images.device))
