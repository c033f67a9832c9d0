"""Radii within which one chart's energy provably stays below another's. docs/atlas.md has proofs.

For the image's own chart i and a rival chart j, a change e to the image leaves exactly the margin

    q(e) = f + 2 D.e + |U_i e|^2 - |U_j e|^2,

where f is the margin now, D half its gradient, and U is read as acting on pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.generators.charts import Solved, select
from anasyn.tensors import dot

LEAST_MULTIPLIER = 1.02
"""Every multiplier t > 1 gives a sound bound. A rough one only loses tightness."""
GREATEST_MULTIPLIER = 1e6


class Contest(NamedTuple):
    """Each image's own chart against all charts. Matrices are (images, charts)."""

    own: Tensor
    """(images,): the best chart of the class that is defended."""
    margins: Tensor
    """f, and infinite for the charts of that class."""
    slopes: Tensor
    """|D|^2."""
    framed_slopes: Tensor
    """|U_j D|^2."""


def contest(charts: Solved, points: Tensor, each: int, classes: Tensor | None = None) -> Contest:
    """Defend `classes`, or else the predicted ones. It costs two matrix products."""
    along = charts.along(points)
    energies = charts.energies(points, along)
    owners = torch.arange(len(energies), device=points.device)[:, None] // each
    allies = owners == (energies.argmin(0) // each if classes is None else classes)
    best, own = energies.where(allies, torch.inf).min(0)

    # With res = d - U'U d and w = U_j d_j, D = res_j - res_i = a - U_j'w for a = x - res_i - m_j.
    # So U_j D = U_j a - U_j U_j'w, and |D|^2 = |a|^2 - w.(U_j a) - w.(U_j D).
    drawings = points - residuals(charts, own, points)
    across = charts.along(drawings)
    framed = across.baddbmm(charts.gram, along, alpha=-1)
    slopes = torch.cdist(charts.centres, drawings).square() - across.add_(framed).mul_(along).sum(1)
    framed_slopes = framed.square_().sum(1)
    margins = (energies - best).masked_fill(allies, torch.inf)
    return Contest(own, margins.T, slopes.clamp(min=0).T, framed_slopes.T)


def residuals(charts: Solved, chosen: Tensor, points: Tensor) -> Tensor:
    """Each point less its best drawing by its chosen chart: half its energy's gradient."""
    gaps, frames = (points - charts.centres[chosen])[..., None, :], select(charts.frames, chosen)
    return (gaps - gaps @ frames.mT @ frames)[..., 0, :]


def plain_radii(margins: Tensor, slopes: Tensor, framed_slopes: Tensor) -> tuple[Tensor, Tensor]:
    """L2 radii that ignore the own chart's curvature and the range of pixels, and their t.

    q(e) >= f - |D|^2 / t - |U_j D|^2 / (t (t - 1)) - t |e|^2.
    """
    # The best t if D lies wholly along the rival chart, or wholly across it; between, a blend.
    flat, along = slopes / margins.clamp(min=1e-30), framed_slopes / slopes.clamp(min=1e-30)
    t = (flat + along + (flat * (flat + along)).sqrt()).clamp(LEAST_MULTIPLIER, GREATEST_MULTIPLIER)
    squares = (margins - slopes / t - framed_slopes / (t * (t - 1))) / t
    return squares.clamp(min=0).sqrt(), t


class Tight(NamedTuple):
    radii: Tensor
    multipliers: Tensor
    changes: Tensor
    """Close to the smallest change that closes each margin."""


def tight_radii(
    charts: Solved,
    basis: Tensor,
    images: Tensor,
    points: Tensor,
    own: Tensor,
    rivals: Tensor,
    margins: Tensor,
    t: Tensor,
    *,
    rounds: int,
) -> Tight:
    """L2 radii against `rivals` (images, count), for changed images that stay in [0, 1].

    q(e) + t |e|^2 is strongly convex, with modulus at least t - 1. So its value and gradient at any
    point bound its minimum over the box, pixel by pixel, and a point near that minimum makes the
    bound exact. Each round is a projected gradient step towards it, and a Newton step on t.
    """
    own_frames, rival_frames = select(charts.frames, own), select(charts.frames, rivals)

    def bend(own_gaps: Tensor, rival_gaps: Tensor) -> Tensor:
        theirs = rival_gaps[..., None, :] @ rival_frames.mT @ rival_frames
        return own_gaps @ own_frames.mT @ own_frames - theirs[..., 0, :]

    own_gaps = (points - charts.centres[own])[:, None]
    rival_gaps = points[:, None] - charts.centres[rivals]
    first_slope = rival_gaps - own_gaps + bend(own_gaps, rival_gaps)
    low, high, t = -images[:, None], 1 - images[:, None], t[..., None]
    slope = first_slope @ basis.T
    for remaining in reversed(range(rounds)):
        change = (slope / -t).clamp(low, high)
        moved = change @ basis
        local_slope = first_slope + bend(moved, moved)
        slope = local_slope @ basis.T
        value = (margins + dot(first_slope + local_slope, moved))[..., None]
        square = dot(change, change)[..., None]
        if remaining:
            # The margin closes at about `stretch` times this change.
            stretch = 1 + value / (2 * t * square + 1e-30)
            t = (t / stretch.clamp(0.5, 2)).clamp(min=LEAST_MULTIPLIER)
    slope = slope.addcmul(t, change)
    step = change.addcdiv(slope, 1 - t).clamp(low, high) - change
    lowest = (value + t * square)[..., 0] + dot(step, (2 * slope).addcmul(t - 1, step))
    return Tight((lowest / t[..., 0]).clamp(min=0).sqrt(), t[..., 0], change)


def dual_radii(margins: Tensor, slopes: Tensor, curvatures: Tensor) -> Tensor:
    """The root of f - 2 a r - k r^2, for any norm: a is D's dual norm, and |U_j e|^2 <= k |e|^2."""
    margins = margins.clamp(0, 1e30)
    return margins / (slopes + (slopes.square() + curvatures * margins).sqrt() + 1e-30)
