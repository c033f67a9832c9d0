"""The model under attack, as the attacks see it: flat images in, margins and gradients out."""

import torch
from torch import Tensor

from anasyn.classifiers.redrawer import Margins, Redrawer
from anasyn.data.images import Shape
from anasyn.robustness.adapter import Adapter, Predictor


class Victim:
    """One of our models, or anyone's with its adapter. It sees `batch_size` images at once."""

    def __init__(
        self, module: Predictor, shape: Shape, batch_size: int, adapter: Adapter | None = None
    ) -> None:
        self.module, self.shape, self.batch_size = module, shape, batch_size
        self.predict = adapter or module
        self.redrawer = module if isinstance(module, Redrawer) else None
        self.thresholded = bool(self.redrawer and self.redrawer.config.binary)

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """The real predictor."""
        return torch.cat([self.call(batch) for batch in images.split(self.batch_size)])

    def margins(self, images: Tensor, targets: Tensor) -> Tensor:
        """The true class's logit minus the best other. Below zero, the answer is wrong."""
        return _margins(self.logits(images), targets, None)

    def gradients(
        self,
        images: Tensor,
        targets: Tensor,
        rivals: Tensor | None,
        *,
        unrolled: bool = False,
        door: Margins | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The margins over `rivals`, or else over the best other class, and their gradients.

        A margin, because cross-entropy on large energies underflows and fakes robustness. With
        `rivals`, our own models run only the searches that matter. A side `door` replaces
        the margin with its own.
        """
        margins, gradients = [], []
        for rows in torch.arange(len(images)).split(self.batch_size):
            with torch.enable_grad():
                batch = images[rows].requires_grad_()
                if door and rivals is not None:
                    margin = door(batch, targets[rows], rivals[rows])
                elif self.redrawer and rivals is not None:
                    duel = self.redrawer.duel(batch, targets[rows], rivals[rows], unrolled=unrolled)
                    margin = duel.margins / self.redrawer.calibration.temperature
                else:
                    chosen = None if rivals is None else rivals[rows]
                    margin = _margins(self.call(batch), targets[rows], chosen)
                # A model that gives no gradient gets a zero one, which the checks then report.
                total = margin.sum() + 0 * batch.sum()
                gradients.append(torch.autograd.grad(total, batch)[0].nan_to_num(0, 0, 0))
            margins.append(margin.detach())
        return torch.cat(margins), torch.cat(gradients)

    def call(self, images: Tensor) -> Tensor:
        logits: Tensor = self.predict(images.unflatten(1, self.shape))
        return logits


def _margins(logits: Tensor, targets: Tensor, rivals: Tensor | None) -> Tensor:
    if rivals is None:
        rivals = logits.detach().scatter(1, targets[:, None], -torch.inf).argmax(dim=1)
    return logits.gather(1, torch.stack([rivals, targets], dim=1)).diff()[:, 0].float()
