"""The atlas: linear charts cover each class, so the search is exact and radii are proved."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.classifiers.base import Classifier, Energies, Evidence
from anasyn.classifiers.explanations import Samples
from anasyn.configs import Atlas
from anasyn.data.images import Images, Shape
from anasyn.errors import AnasynError
from anasyn.generators import certificate
from anasyn.generators.charts import Charts, Solved
from anasyn.generators.likelihoods import FreeGain, choose_likelihood
from anasyn.tensors import dot

ROUNDOFF = 2.0**-24
"""Of float32."""


class _Copy(NamedTuple):
    """What the predictor needs, in one precision."""

    mean: Tensor
    basis: Tensor
    solved: Solved


class AtlasClassifier(Classifier):
    """A class's energy is its best chart's, so classifying is one matrix product.

    The answer is always that of the float64 charts, for which radii are proved: an image whose
    margin float32 could get wrong is scored again.
    """

    CERTIFIED_NORMS = ("l1", "l2", "linf")
    VALUES_AT_ONCE = 800_000
    """So little is done per pixel that larger batches lose their time to memory."""
    VALUES_IN_CACHE = 1_000_000
    TIGHTENED_RIVALS = 3

    config: Atlas

    def __init__(self, config: Atlas, classes: NDArray[Any], shape: Shape, charts: Charts) -> None:
        super().__init__(config, classes, choose_likelihood(config.likelihood, shape))
        self.charts = charts.requires_grad_(False)
        self.free_gain = isinstance(self.likelihood, FreeGain)
        self._solve()
        self.eval()

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """`to`, `cuda` and `float` act on the weights. The float64 copy must stay float64."""
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._solve()
        return self

    def _solve(self) -> None:
        mean, basis = self.charts.mean, self.charts.basis()
        solved = self.charts.solve(torch.float64).contracted()
        self.exact = _Copy(mean.double(), basis, solved)
        self.quick = _Copy(mean.float(), basis.float(), Solved(*(part.float() for part in solved)))
        self.farthest_centre = float(solved.centres.norm(dim=1).max())
        self.largest_offset = float(solved.offsets.abs().max())
        farthest_image = mean.abs().maximum((1 - mean).abs()).double().norm()
        self.slack = float(8 * ROUNDOFF * self._scale(farthest_image))
        """The margin that rounding the logits to float32 could close."""

    @classmethod
    def from_weights(
        cls, config: Any, classes: NDArray[Any], shape: Shape, weights: Mapping[str, Tensor]
    ) -> Self:
        charts = Charts(len(classes), config.charts, config.rank, config.dimensions, shape.pixels)
        charts.load_state_dict(weights)
        return cls(config, classes, shape, charts)

    def weights(self) -> Mapping[str, Tensor]:
        return self.charts.state_dict()

    def with_search(self, **changes: Any) -> Self:
        if changes:
            raise AnasynError(f"An atlas's search is exact, and has no setting {min(changes)}.")
        return self

    def energies(self, images: Tensor) -> Energies:
        searches = torch.full((len(images),), len(self.classes))
        # With a free gain, the margins of a dim image are below what float32 can promise.
        if self.free_gain or not _float32_is_ieee(images.device):
            return Energies(self._energies(self.exact, images).float(), searches)
        energies = self._energies(self.quick, images)
        margins = energies.detach().topk(2, largest=False).values.diff()[:, 0]
        close = (margins <= 2 * self._float32_error(images.detach())).nonzero()[:, 0]
        if len(close):
            again = self._energies(self.exact, images[close]).float()
            energies = energies.index_copy(0, close, again)
        return Energies(energies, searches)

    def evidence(self, images: Tensor, leading: Tensor) -> Evidence:
        (mean, basis, solved), each = self.quick, self.charts.each
        points = (images - mean) @ basis
        by_class = solved.energies(points, solved.along(points)).T.unflatten(1, (-1, each))
        charts = leading * each + by_class.argmin(2).gather(1, leading)
        drawn = (points[:, None] - certificate.residuals(solved, charts, points[:, None])) @ basis.T
        lit = isinstance(self.likelihood, FreeGain) and self.likelihood.background(images)[:, None]
        pictures = (drawn + (mean if lit is False else lit)).clamp(0, 1)
        energies = self.energies(images).values.gather(1, leading)
        return Evidence(energies, pictures, [[] for _ in images])

    def samples(self, count: int = 8) -> list[Samples]:
        """The charts' centres or, with a free gain, their longest tangents."""
        mean, basis, solved = self.quick
        if self.free_gain:
            longest = torch.linalg.svd(self.charts.tangents, full_matrices=False).Vh[:, 0] @ basis.T
            pictures = 0.5 + longest / (2 * longest.abs().amax(1, keepdim=True))
        else:
            pictures = (mean + solved.centres @ basis.T).clamp(0, 1)
        by_class = pictures.view(len(self.classes), -1, *self.shape)[:, :count].cpu().numpy()
        return [Samples([n], some) for n, some in zip(self.classes.tolist(), by_class, strict=True)]

    def certify(self, images: Images, norm: str = "l2") -> NDArray[Any]:
        if norm not in self.CERTIFIED_NORMS:
            raise AnasynError(
                f"Radii are proved in {', '.join(self.CERTIFIED_NORMS)}, not {norm!r}."
            )
        radii = (
            self._l2_radii if norm == "l2" else partial(self._other_radii, *self._curvatures(norm))
        )

        def certify_batch(batch: Tensor) -> tuple[Tensor]:
            parts = batch.flatten(1).double().split(self._at_once // 2)
            return (torch.cat([radii(part) if len(part) else part[:, 0] for part in parts]),)

        return self._map(certify_batch, images)[0].numpy()

    @property
    def _at_once(self) -> int:
        budget = self.VALUES_IN_CACHE * (1 if self.device.type == "cpu" else 100)
        return 32 * max(1, budget // (32 * len(self.quick.solved.affine)))

    def _energies(self, copy: _Copy, images: Tensor) -> Tensor:
        centred, solved = images - copy.mean, copy.solved
        points = centred @ copy.basis
        best = [
            solved.energies(some, solved.along(some)).view(-1, self.charts.each, len(some)).amin(1)
            for some in points.split(self._at_once)
        ]
        return self._completed(torch.cat(best, dim=1).T, centred, points)

    def _completed(self, energies: Tensor, centred: Tensor, points: Tensor) -> Tensor:
        """Add what all classes share. Neither step here can change which class is best.

        With a free gain, an energy is taken at a standard contrast, so that one temperature and
        one threshold suit dim images and bright ones.
        """
        if not self.free_gain:
            return energies + dot(centred, centred)[:, None]
        least, standard = self.contrasts
        return standard * (1 + energies / (dot(points, points)[:, None] + least))

    @property
    def contrasts(self) -> tuple[float, float]:
        """Squared lengths in the subspace: that of noise, and the standard one."""
        return FreeGain.NOISE**2 * self.charts.axes.shape[1], FreeGain.LENGTH**2

    def _scale(self, distances: Tensor) -> Tensor:
        """Bounds every term of an energy, for images at these distances from the mean."""
        return (distances + self.farthest_centre).square() + self.largest_offset

    def _float32_error(self, images: Tensor) -> Tensor:
        """A worst-case bound on the error of a float32 energy, for sums taken in any order."""
        _, rank, dimensions = self.charts.tangents.shape
        growth = 1.01 * ROUNDOFF * (self.shape.pixels + dimensions + rank + 8)
        terms = 2 * (math.sqrt(dimensions) + math.sqrt(rank) + 2)
        return growth * terms * self._scale((images - self.quick.mean).norm(dim=1))

    def _contest(self, images: Tensor) -> tuple[Tensor, certificate.Contest]:
        """The images' coordinates, and their margins less the slack."""
        copy = self.exact
        points = (images - copy.mean) @ copy.basis
        contest = certificate.contest(copy.solved, points, self.charts.each)
        return points, contest._replace(margins=contest.margins - self.slack)

    def _l2_radii(self, images: Tensor) -> Tensor:
        return self._l2_table(images, *self._contest(images)).amin(dim=1)

    def _l2_table(self, images: Tensor, points: Tensor, contest: certificate.Contest) -> Tensor:
        """(images, charts): the plain bound for every rival, and the tight one for the nearest."""
        radii, t = certificate.plain_radii(*contest[1:])
        count = min(self.TIGHTENED_RIVALS, radii.shape[1] - self.charts.each)
        plain, rivals = radii.topk(count, largest=False)
        quick, exact = (
            certificate.Duels(copy.solved, copy.basis, images, points, contest.own, rivals)
            for copy in (self.quick, self.exact)
        )
        tight = exact.radii(*quick.approach(t.gather(1, rivals)), self.slack)
        return radii.scatter(1, rivals, plain.fmax(tight))

    def _curvatures(self, norm: str) -> tuple[float, Tensor]:
        """The dual norm's order, and for each chart a k with |U e|^2 <= k |e|^2 in `norm`."""
        curvatures = []
        for frame in self.exact.solved.frames:
            rows = frame @ self.exact.basis.T
            if norm == "l1":
                curvatures.append(rows.square().sum(0).max())
            else:
                by_entries = sum((part.T @ rows).abs().sum() for part in rows.split(1024, dim=1))
                curvatures.append(torch.as_tensor(by_entries).clamp(max=self.shape.pixels))
        return (math.inf if norm == "l1" else 1), torch.stack(curvatures)

    def _other_radii(self, dual: float, curvatures: Tensor, images: Tensor) -> Tensor:
        solved, basis = self.exact.solved, self.exact.basis
        points, contest = self._contest(images)
        own = certificate.residuals(solved, contest.own, points)
        slopes = []
        for centre, frame in zip(solved.centres, solved.frames, strict=True):
            gaps = points - centre
            slopes.append(((gaps - gaps @ frame.T @ frame - own) @ basis.T).norm(dual, dim=1))
        radii = certificate.dual_radii(contest.margins, torch.stack(slopes, dim=1), curvatures)
        # An L2 ball holds the L1 ball of the same radius, and a smaller Linf ball.
        inscribed = self._l2_table(images, points, contest) / self.shape.pixels ** (0.5 / dual)
        return radii.maximum(inscribed).amin(dim=1)


def _float32_is_ieee(device: torch.device) -> bool:
    """False wherever a matrix product might use TF32 or bfloat16."""
    mkldnn: Any = torch.backends.mkldnn
    return device.type == "cpu" and mkldnn.matmul.fp32_precision in ("none", "ieee")
