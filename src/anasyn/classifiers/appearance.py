"""How an image looks, apart from what it shows: its grain, its tones, its colours and its layout.

A lens hides what it has not learned to see, and a decoder draws a plain image easily. So energies
alone accept many pictures of other subjects, which these few numbers tell apart.
"""

from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anasyn.data.images import Shape

SCALES = 3
"""Each has half the side of the one before."""
CELLS = 4
"""Each way, in the layout."""
FLOOR = 1e-4
"""Under a logarithm's argument, where an image's contrast is 1."""
FAINTEST = 1e-3
"""In pixels' values, a quarter of a grey level. Less contrast than this is not amplified."""
VALUES_IN_CACHE = 250_000


class Description(nn.Module):
    """From flat images to (images, features). Dimming an image hardly changes any of them.

    Saved models rest on these exact features, so a change to them needs a migration.
    """

    down: Tensor
    across: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.scales = sum(min(shape[1:]) >> scale >= 3 for scale in range(SCALES))
        self.size = 9 * self.scales + CELLS**2 * (1 + bool(self.scales)) + 6 + 6 * (shape[0] > 1)
        for name, side in {"down": shape.height, "across": shape.width}.items():
            means = F.adaptive_avg_pool1d(torch.eye(side), CELLS)  # (side, cells)
            self.register_buffer(name, means, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        at_once = max(1, VALUES_IN_CACHE // self.shape.pixels)
        if not torch.compiler.is_exporting() and images.is_cpu and len(images) > at_once:
            return torch.cat(list(map(self.forward, images.split(at_once))))
        planes = images.unflatten(1, self.shape)
        colour = planes.mean((2, 3), keepdim=True)
        brightness, detail = colour.mean(1).flatten(1) + 2 * FAINTEST, planes - colour
        contrast = (detail.square().mean((1, 2, 3), keepdim=True) + FAINTEST**2).sqrt()
        detail = detail / contrast
        grey = detail.mean(1, keepdim=True)
        features = [(contrast.flatten(1) / brightness).log(), self._layout(grey)]
        features += [*self._tones(grey.flatten(1)), *self._grain(grey)]
        if self.shape.channels > 1:
            tints = (detail - grey).square().mean((2, 3))
            features += [(tints + FLOOR).log(), colour.flatten(1) / brightness]
        return torch.cat(features, dim=1)

    def _layout(self, maps: Tensor) -> Tensor:
        return (self.down.T @ maps @ self.across).flatten(1)

    def _tones(self, grey: Tensor) -> Iterator[Tensor]:
        """The shape of the histogram: its skew, its tails, and how full its middle and top are."""
        squares, darkest = grey.square(), grey.amin(1, keepdim=True)
        levels = (grey - darkest) / (grey.amax(1, keepdim=True) - darkest + FLOOR)
        yield (squares * grey).mean(1, keepdim=True).asinh()
        for values in (
            grey.abs(),
            squares.square(),
            levels * (1 - levels),
            levels.square().square(),
        ):
            yield (values.mean(1, keepdim=True) + FLOOR).log()

    def _grain(self, grey: Tensor) -> Iterator[Tensor]:
        """At each scale: each filter's power, how evenly that is spread, and the spots' sign."""
        for scale in range(self.scales):
            responses = _filtered(grey[:, 0])
            squares = responses.square()
            powers = squares.mean((2, 3)) + FLOOR
            yield powers.log()
            yield (_halved(squares) + FLOOR).log().mean((2, 3)) - powers.log()
            skews = (squares[:, 3:] * responses[:, 3:]).mean((2, 3)) / powers[:, 3:] ** 1.5
            yield skews.asinh()
            if scale == 0:
                edges = F.pad(squares[:, :1] + squares[:, 1:2], (1, 1, 1, 1))
                yield (self._layout(edges) + 10 * FLOOR).log()
            grey = _halved(grey)


def _filtered(grey: Tensor) -> Tensor:
    """(images, 4, height - 2, width - 2): edges both ways, corners and spots.

    With one input channel, slices are several times as fast as a convolution.
    """
    across, down = grey[:, 1:, 1:] - grey[:, 1:, :-1], grey[:, 1:, 1:-1] - grey[:, :-1, 1:-1]
    right, below = across[:, :-1, 1:], down[:, 1:]
    corners, spots = across[:, 1:, 1:] - right, right - across[:, :-1, :-1] + below - down[:, :-1]
    return torch.stack([right, below, corners, spots], dim=1)


def _halved(maps: Tensor) -> Tensor:
    """The means of 2x2 cells, if there are any."""
    if min(maps.shape[2:]) < 2:
        return maps
    rows = maps[:, :, :-1:2] + maps[:, :, 1::2]
    return (rows[..., :-1:2] + rows[..., 1::2]) / 4


class Appearance(nn.Module):
    """A Gaussian for each class, over descriptions."""

    MAX_COVARIANCES = 50
    """More classes than this share one, which keeps the file small."""
    PRIOR_IMAGES = 30
    """The covariance of all classes counts as this many of a class's own images."""
    LEAST_DEVIATION, RIDGE = 0.01, 0.003
    """Added to a feature's deviation and then, in its units, to the variance in any direction."""

    means: Tensor
    """(classes, features)."""
    whitenings: Tensor
    """(classes or 1, features, features)."""

    def __init__(self, classes: int, features: int) -> None:
        super().__init__()
        count = classes if classes <= self.MAX_COVARIANCES else 1
        self.register_buffer("means", torch.zeros(classes, features))
        self.register_buffer("whitenings", torch.zeros(count, features, features))

    def forward(self, descriptions: Tensor, class_ids: Tensor) -> Tensor:
        """The logarithm of each one's squared Mahalanobis distance from its class."""
        # One product with every class's matrix is quicker than fetching each image's own.
        whitened = (descriptions - self.means[class_ids]) @ self.whitenings.flatten(0, 1).T
        squares: Tensor = whitened.unflatten(1, self.whitenings.shape[:2]).square().sum(2)
        own = class_ids.clamp(max=len(self.whitenings) - 1)
        return (squares.gather(1, own[:, None])[:, 0] + 1).log()

    @classmethod
    def fit(cls, descriptions: Tensor, class_ids: Tensor, classes: int) -> Self:
        """A class with no images gets the mean and the spread of all."""
        model = cls(classes, descriptions.shape[1])
        centre = descriptions.mean(0)
        units = descriptions.std(0, correction=0) + cls.LEAST_DEVIATION
        rows, counts = ((descriptions - centre) / units).double(), class_ids.bincount(None, classes)
        sums = rows.new_zeros(classes, len(centre)).index_add(0, class_ids, rows)
        means = sums / (counts[:, None] + 0.5)
        gaps, overall = rows - means[class_ids], rows.T @ rows / len(rows)
        shared, ridge = gaps.T @ gaps / len(gaps), cls.RIDGE * torch.eye(len(centre))
        for class_id, whitening in enumerate(model.whitenings):
            own = gaps[class_ids == class_id] if len(model.whitenings) > 1 else gaps
            covariance = (own.T @ own + cls.PRIOR_IMAGES * shared) / (len(own) + cls.PRIOR_IMAGES)
            lower = torch.linalg.cholesky(covariance + overall / (1 + len(own)) + ridge)
            whitening.copy_((lower.inverse() / units).half())  # which halves the file
        model.means.copy_(centre + units * means)
        return model
