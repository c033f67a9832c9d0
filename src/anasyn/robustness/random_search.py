"""A gradient-free attack: propose a random change, and keep it if the margin falls.

The proposals are simple forms of the Square attack (Andriushchenko et al. 2020) and, for L0, of
Sparse-RS (Croce et al. 2022).
"""

import torch
from torch import Tensor

from anasyn.robustness.norms import L0
from anasyn.robustness.pgd import cosine_schedule
from anasyn.robustness.verifier import Verifier


def random_search(verifier: Verifier, rows: Tensor, queries: int) -> None:
    images, class_ids, radii = verifier.images[rows], verifier.class_ids[rows], verifier.radii(rows)
    propose = _move_pixels if isinstance(verifier.norm, L0) else _paint_square
    draws = verifier.uniform(rows, "random search", queries, 3 + verifier.victim.shape.channels)
    best, lowest = images, verifier.victim.margins(images, class_ids)
    for step_size, draw in zip(cosine_schedule(queries), draws.unbind(dim=1), strict=True):
        proposal = propose(verifier, images, best, draw, step_size)
        points = verifier.norm.project(proposal, images, radii)
        margins = verifier.victim.margins(points, class_ids)
        # Ties are accepted, so that the search crosses plateaus.
        best, lowest = points.where((margins <= lowest)[:, None], best), lowest.fmin(margins)
    verifier.submit("random search", rows, best)


def _paint_square(
    verifier: Verifier, images: Tensor, points: Tensor, draw: Tensor, step_size: float
) -> Tensor:
    """Set a square, smaller as the search goes on, to a corner of the colour cube."""
    _, height, width = shape = verifier.victim.shape
    side = 1 + (draw[:, 2:3] * step_size * min(height, width) / 3).floor()
    spans = []
    for length, place in ((height, draw[:, :1]), (width, draw[:, 1:2])):
        offsets = torch.arange(length, device=draw.device) - (place * (length - side + 1)).floor()
        spans.append((offsets >= 0) & (offsets < side))
    inside = spans[0][:, None, :, None] & spans[1][:, None, None, :]
    return draw[:, 3:, None, None].round().where(inside, points.unflatten(1, shape)).flatten(1)


def _move_pixels(
    verifier: Verifier, images: Tensor, points: Tensor, draw: Tensor, step_size: float
) -> Tensor:
    """Paint one pixel. If the budget is spent, first restore a random one of those changed."""
    changed = (points != images).unflatten(1, (verifier.victim.shape.channels, -1)).any(dim=1)
    count = changed.sum(dim=1, keepdim=True)
    restored = changed.cumsum(dim=1) == 1 + (draw[:, 2:3] * count).floor()
    restored &= count >= verifier.threat.epsilon
    points = images.where(restored.repeat(1, verifier.victim.shape.channels), points)
    return _paint_square(verifier, images, points, draw, step_size=0)
