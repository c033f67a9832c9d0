"""Radii within which one chart's energy provably stays below another's.

For the image's own chart i and a rival chart j, a change e to the image leaves exactly the margin

    q(e) = f + 2 D.e + |U_i e|^2 - |U_j e|^2,

where f is the margin now, D half its gradient, and U is read as acting on pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from anasyn.generators.charts import Solved, select
from anasyn.tensors import dot

MIN_MULTIPLIER = 1.02
"""Every multiplier t > 1 gives a sound bound. A rough one only loses tightness."""
MAX_MULTIPLIER = 1e6
"""Keeps t finite where a margin is zero."""


class Margins(NamedTuple):
    """Each image's own chart against all charts. Matrices are (images, charts)."""

    own: Tensor
    """(images,): the best chart of the class that is defended."""
    values: Tensor
    """f, and infinite for the charts of that class."""
    slopes: Tensor
    """|D|^2."""
    framed_slopes: Tensor
    """|U_j D|^2."""


def margins_of(charts: Solved, points: Tensor, class_ids: Tensor | None = None) -> Margins:
    """Defend `class_ids`, or else the predicted ones. It costs two matrix products."""
    along, each = charts.along(points), charts.each  # (charts, rank, points)
    energies = charts.scores(points, along)  # (charts, points)
    allies = charts.belong_to(energies.argmin(0) // each if class_ids is None else class_ids)
    best, own = energies.where(allies, torch.inf).min(0)

    # With res = d - U'U d and w = U_j d_j, D = res_j - res_i = a - U_j'w for a = x - res_i - m_j.
    # So U_j D = U_j a - U_j U_j'w, and |D|^2 = |a|^2 - w.(U_j a) - w.(U_j D).
    drawings = points - charts.residuals(own, points)
    across = charts.along(drawings)
    framed = across.baddbmm(charts.gram, along, alpha=-1)
    squares = dot(charts.centres, charts.centres)[:, None] + dot(drawings, drawings)
    squares = squares.addmm(charts.centres, drawings.T, alpha=-2)  # |a|^2
    slopes = squares - across.add_(framed).mul_(along).sum(1)
    framed_slopes = framed.square_().sum(1)
    margins = (energies - best).masked_fill(allies, torch.inf)
    return Margins(own, margins.T, slopes.clamp(min=0).T, framed_slopes.T)


def plain_radii(of: Margins) -> tuple[Tensor, Tensor]:
    """L2 radii that ignore the own chart's curvature and the range of pixels, and their t.

    q(e) >= f - |D|^2 / t - |U_j D|^2 / (t (t - 1)) - t |e|^2.
    """
    _, margins, slopes, framed_slopes = of
    # The best t if D lies wholly along the rival chart, or wholly across it; between, a blend.
    flat, along = slopes / margins.clamp(min=1e-30), framed_slopes / slopes.clamp(min=1e-30)
    blend = flat + along + (flat * (flat + along)).sqrt()
    # The best t is at least this. Nearer to 1, the last term could swallow a wide margin.
    framed = flat * along
    least = 1 + framed + (framed * (framed + 1)).sqrt()
    t = blend.maximum(least).clamp(MIN_MULTIPLIER, MAX_MULTIPLIER)
    squares = (margins - slopes / t - framed_slopes / (t * (t - 1))) / t
    return squares.clamp(min=0).sqrt(), t


class TightBound:
    """Each image's own chart against a few `rivals` (images, count), for changes within [0, 1].

    `basis` (pixels, dimensions) is a linear lens's matrix. Tensors are (images, count, ...).
    """

    def __init__(
        self,
        charts: Solved,
        basis: Tensor,
        images: Tensor,
        points: Tensor,
        own: Tensor,
        rivals: Tensor,
    ) -> None:
        images, points = images.to(basis.dtype)[:, None], points.to(basis.dtype)[:, None]
        self.basis, self.low, self.high = basis, -images, 1 - images
        self.charts, self.own_frames, self.rivals = charts, select(charts.frames, own), rivals
        self.own_gaps = points - charts.centres[own, None]
        self.gaps = points - charts.centres[rivals]
        self.offsets = charts.offsets[rivals] - charts.offsets[own, None]

    def approach(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """A change near the smallest that closes each margin, and its t. It proves nothing.

        Two projected gradient steps on q(e) + t |e|^2, with a Newton step on t between them.
        """
        t = t.to(self.basis.dtype)[..., None]
        change = (self._margins(None)[1] / -t).clamp(self.low, self.high)
        margins, slopes = self._margins(change)
        # The margin closes at about `stretch` times this change.
        stretch = 1 + margins[..., None] / (2 * t * dot(change, change)[..., None] + 1e-30)
        t = (t / stretch.clamp(0.5, 2)).clamp(min=MIN_MULTIPLIER)
        return (slopes / -t).clamp(self.low, self.high), t[..., 0]

    def radii(self, change: Tensor, t: Tensor, slack: Tensor | float = 0) -> Tensor:
        """L2 radii within which each margin stays above `slack`, for any `change` and any t > 1.

        q(e) + t |e|^2 is strongly convex, with modulus at least t - 1. So its value and gradient
        at one point bound its minimum over the box, pixel by pixel: exactly, if that is the point.
        """
        change, t = change.to(self.basis.dtype), t.to(self.basis.dtype)
        margins, slopes = self._margins(change)
        slopes, modulus = slopes.addcmul(t[..., None], change), t[..., None] - 1
        step = change.addcdiv(slopes, -modulus).clamp(self.low, self.high) - change
        lowest = margins + t * dot(change, change) + dot(step, (2 * slopes).addcmul(modulus, step))
        return ((lowest - slack) / t).clamp(min=0).sqrt()

    def _margins(self, change: Tensor | None) -> tuple[Tensor, Tensor]:
        """q at the change, and half its gradient in pixels."""
        moved = 0 if change is None else change @ self.basis
        own_gaps, gaps = self.own_gaps + moved, self.gaps + moved
        ours = own_gaps - own_gaps @ self.own_frames.mT @ self.own_frames
        theirs = gaps - self.charts.projected(self.rivals, gaps)
        margins = dot(gaps, theirs) - dot(own_gaps, ours) + self.offsets
        return margins, (theirs - ours) @ self.basis.T


def dual_radii(margins: Tensor, slopes: Tensor, curvatures: Tensor) -> Tensor:
    """The root of f - 2 a r - k r^2, for any norm: a is D's dual norm, and |U_j e|^2 <= k |e|^2."""
    margins = margins.clamp(0, 1e30)
    return margins / (slopes + (slopes.square() + curvatures * margins).sqrt() + 1e-30)
