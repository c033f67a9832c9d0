"""Made-up images of no class, which a lens learns not to mistake for known ones. All are NCHW."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anasyn.data.images import Shape

GRAINS = (1, 3, 8)
"""The sides, in pixels, of noise's specks."""
KNOTS = (3, 5, 8)
"""Each way, in the smooth fields whose contours make doodles. More give a more winding outline."""
OVERTURNED = 1 / 8
"""The share of a batch that is also shown overturned."""


def noise_images(shape: Shape, rng: torch.Generator) -> Tensor:
    """For each grain, one in colour and one in grey."""
    images = []
    for grain, channels in itertools.product(GRAINS, (shape.channels, 1)):
        coarse = torch.rand(1, channels, *(max(2, n // grain) for n in shape[1:]), generator=rng)
        images.append(F.interpolate(coarse, shape[1:], mode="bilinear").expand(1, *shape))
    return torch.cat(images)


def doodles(shape: Shape, rng: torch.Generator) -> Tensor:
    """Blobs and scribbles about the middle, each in one random colour on another."""
    coarse = (torch.randn(2, 2, knots, knots, generator=rng) for knots in KNOTS)
    fields = torch.cat([F.interpolate(some, shape[1:], mode="bicubic") for some in coarse])
    rows, columns = (torch.linspace(-1, 1, side).square() for side in shape[1:])
    smallness, kinds = torch.rand(2, len(fields), 1, 1, 1, generator=rng)
    # A blob is where a bumpy hill stands above zero, and a scribble is a contour line within it.
    hills = 1 + 0.6 * fields[:, :1] - 2.5 * smallness * (rows[:, None] + columns)
    blobs, lines = (8 * hills).sigmoid(), (-(4 * fields[:, 1:]).square()).clamp(min=-30).exp()
    paper, ink = torch.rand(2, len(fields), shape.channels, 1, 1, generator=rng)
    return torch.lerp(paper, ink, blobs * lines.where(kinds < 0.5, 1))


def overturned(images: Tensor, rng: torch.Generator) -> Tensor:
    """Some of the images, upside down or on their sides: the data's own look, with wrong shapes.

    None is merely mirrored, which many subjects are by nature. Where a subject has no upright
    either, these look like ordinary images, and their pulls on the lens cancel out.
    """
    count = math.ceil(OVERTURNED * len(images))
    chosen = images[torch.randperm(len(images), generator=rng)[:count]]
    turns = (1, 2, 3) if images.shape[2] == images.shape[3] else (2,)
    flipped, *parts = chosen.tensor_split(1 + len(turns))
    turned = (part.rot90(quarters, (2, 3)) for part, quarters in zip(parts, turns, strict=True))
    return torch.cat([flipped.flip(2), *turned])
