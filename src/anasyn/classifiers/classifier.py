"""The model that users hold: a frozen pipeline, and a rejector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anasyn.classifiers.files import SavedModel
from anasyn.classifiers.judging import recalibrated
from anasyn.classifiers.novelty import Novelty
from anasyn.classifiers.rejector import Rejector
from anasyn.configs import SEARCH_SETTINGS
from anasyn.data.datasets import labelled
from anasyn.data.frames import prepared
from anasyn.data.images import Images, as_tensor, in_batches, to_unit
from anasyn.data.labels import Labels
from anasyn.data.torch_datasets import TorchDataset
from anasyn.errors import AnasynError
from anasyn.files import PathLike, write_atomically
from anasyn.pipelines.assembly import frozen_pipeline
from anasyn.pipelines.base import Radii
from anasyn.pipelines.explanations import Decision, Explanation, Redrawing, Samples
from anasyn.progress import track
from anasyn.tensors import full_precision, repeatable


@dataclass(frozen=True)
class Classification:
    """One row per image. Columns follow the model's `classes`."""

    labels: NDArray[Any]
    probabilities: NDArray[Any]
    """Nearly flat for a rejected image."""
    energies: NDArray[Any]
    """In units of squared pixel error. Lower is better."""
    rejected: NDArray[Any]
    """True for "none of these": where the novelty is above zero."""
    searches: NDArray[Any]
    novelty: NDArray[Any]
    """Higher is stranger. It compares images under one model, and not one model with another."""

    @property
    def confidence(self) -> NDArray[Any]:
        """The probability of each predicted label."""
        confidence: NDArray[Any] = self.probabilities.max(axis=1)
        return confidence


class Classifier(nn.Module):
    """A frozen torch module from float NCHW images in [0, 1] to logits, differentiable in them.

    >>> import anasyn, torch
    >>> anasyn.load("mnist-atlas")(torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """

    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        super().__init__()
        self.config, self.shape = saved.blueprint.config, saved.blueprint.shape
        self.classes = saved.blueprint.classes
        """The labels, in logit order."""
        self.seen = saved.seen
        """Fingerprints of the images that `fit` was given, so that no test need count them."""
        self.held_out_by_position, self.record = saved.held_out_by_position, saved.record
        with torch.inference_mode(False), repeatable(device):
            self.pipeline = frozen_pipeline(saved.blueprint, saved.weights, device)
            score = None
            if saved.novelty:
                score = Novelty.loaded(len(self.classes), self.shape, saved.novelty)
            self.rejector = Rejector(**saved.calibration, score=score).to(device)
        self.register_load_state_dict_post_hook(_prepare_again)  # type: ignore[no-untyped-call]
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if not (isinstance(images, Tensor) and images.is_floating_point()):
            raise AnasynError("Calling a model needs a float tensor. For other input use predict.")
        if tuple(images.shape[1:]) != self.shape:
            raise AnasynError(
                f"The model takes tensors of shape (N, {', '.join(map(str, self.shape))}), "
                f"not {tuple(images.shape)}."
            )
        # Attacks and finite differences overshoot a little, so only a wrong scale is an error.
        if not ((images - 0.5).abs() <= 1).all():
            raise AnasynError("Pixels must lie in [0, 1], but these have NaN or another scale.")
        with repeatable(self.device), full_precision(images):
            batches = images.float().flatten(1).split(self.batch_size)
            return self.rejector.logits(torch.cat([self._energies(some)[0] for some in batches]))

    def prepare(self, frames: Images) -> Tensor:
        """Arrays of any size, grey or RGB, as `predict` would read files with those pixels.

        It takes one frame, a batch, or a list of frames, and gives a float NCHW tensor.

        >>> import anasyn, numpy
        >>> anasyn.load("mnist-atlas").prepare(numpy.zeros((480, 640, 3), "uint8")).shape
        torch.Size([1, 1, 28, 28])
        """
        return to_unit(prepared(frames, self.shape)).to(self.device)

    def classify(self, images: Images, *, progress: bool = False) -> Classification:
        """Labels, with their probabilities and energies, what was rejected, and the work done."""

        def classify_batch(batch: Tensor) -> tuple[Tensor, ...]:
            energies, searches = self._energies(batch)
            return *self.rejector(energies, batch), energies, searches

        results = self._map(classify_batch, images, progress=progress)
        class_ids, probabilities, rejected, novelty, energies, searches = results
        labels = self.classes[class_ids]
        return Classification(labels, probabilities, energies, rejected, searches, novelty)

    def predict(self, images: Images) -> NDArray[Any]:
        """The label of each image. It is quicker than `classify`, which needs every energy."""
        answers = self.pipeline.answers
        (class_ids,) = self._map(lambda x: (answers(x) if len(x) else x[:, 0].long(),), images)
        labels: NDArray[Any] = self.classes[class_ids]
        return labels

    def explain(self, images: Images, leading: int = 3) -> list[Explanation]:
        """For each image, how the `leading` classes redraw it, and the decisions on the way."""
        if leading < 1:
            raise AnasynError(f"leading must be at least 1, not {leading}.")
        batches = filter(len, in_batches(images, self.shape, self.batch_size)[1])
        with torch.inference_mode(), repeatable(self.device):
            return [one for batch in batches for one in self._explain(batch, leading)]

    def samples(self, count: int = 8) -> list[Samples]:
        """Up to `count` pictures that each class draws unprompted; for a code, each bit's sides."""
        with repeatable(self.device):
            return self.pipeline.samples(count)

    def certify(self, images: Images, norm: str = "l2") -> NDArray[Any]:
        """For each image, a radius within which the predicted class provably cannot change.

        It is in the pixels of the model's input, and covers every changed image in [0, 1].
        """
        if (prover := self.pipeline.prover(norm)) is None:
            raise AnasynError(f"Only an atlas proves radii. {self.way_to_atlas}")
        if norm not in (norms := self.pipeline.certified_norms):
            raise AnasynError(f"Radii are proved in {', '.join(norms)}, not {norm!r}.")
        return self._radii(prover, images)

    def certify_rejection(self, images: Images) -> NDArray[Any]:
        """For each image, an L2 radius within which every image in [0, 1] is provably rejected.

        It is 0 for an image that is accepted, or that is rejected only for how odd it looks.
        """
        if (radii := self.pipeline.rejection_prover(self.rejector.surely_rejects)) is None:
            raise AnasynError(f"Only an atlas proves radii. {self.way_to_atlas}")
        return self._radii(radii, images)

    def calibrate(
        self,
        images: Images | TorchDataset,
        labels: Labels | None = None,
        keep: float = 0.95,
        unknown: Images | None = None,
        *,
        groups: Labels | None = None,
        progress: bool = False,
    ) -> Self:
        """A copy with the same weights, which rejects all but `keep` of images like these.

        Args:
            images: New ones, as the model will meet them. Any that it was trained on are left out.
            labels: Their classes. Images of a class that the model lacks count as unknown.
            keep: The share of ordinary images that is not to be rejected.
            unknown: Examples of what should be rejected. They choose the form of the score.
            groups: One per image, as for `fit`.
            progress: Show progress bars on stderr.
        """
        data = labelled(images, labels, self.shape, groups)
        model = type(self)(self.saved(), self.device)
        strangers = None if unknown is None else as_tensor(unknown, self.shape).cpu()
        with torch.inference_mode(False), torch.no_grad(), repeatable(self.device):
            rejector = recalibrated(self, data, keep, strangers, progress=progress)
            model.rejector = rejector.to(self.device).eval()
        return model

    def estimate_radius(self, images: Images) -> NDArray[Any]:
        """For each image, an *estimate* of the L2 distance to the nearest other answer.

        It is a bound only if every search found its global optimum, which nothing guarantees. It
        searches every group in every contest of the predicted class, whatever the shortlist.
        """
        if (estimator := self.pipeline.radius_estimator()) is None:
            raise AnasynError(
                "The radius estimate does not hold for a binary model, a free gain, a tree that "
                "has a beam or follows both branches, or a shared latent space. For an atlas, use "
                "certify."
            )
        return self._radii(estimator, images)

    def with_search(self, **changes: Any) -> Self:
        """The same weights and calibration under other values of `SEARCH_SETTINGS`."""
        known = [name for name in SEARCH_SETTINGS if hasattr(self.config, name)]
        if unknown := changes.keys() - known:
            cure = f"Use {', '.join(known)}" if known else "Its search is exact"
            raise AnasynError(
                f"{min(unknown)} is not a search setting of {self.config.name}. {cure}."
            )
        saved = self.saved()
        blueprint = replace(saved.blueprint, config=replace(self.config, **changes))
        return type(self)(replace(saved, blueprint=blueprint), self.device)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        write_atomically(Path(path), self.saved().to_bytes())

    def saved(self) -> SavedModel:
        rejector, pipeline = self.rejector, self.pipeline
        calibration = {name: float(value) for name, value in rejector.named_buffers(recurse=False)}
        novelty = rejector.score.state_dict() if rejector.score else {}
        parts = pipeline.blueprint, pipeline.state_dict(), calibration, novelty
        return SavedModel(*parts, self.seen, self.held_out_by_position, self.record)

    @property
    def way_to_atlas(self) -> str:
        start = " --start MODEL" * self.pipeline.draws_each_class
        return (
            f"This model is {self.config.name}. To make an atlas of it: "
            f"anasyn train DATA --method atlas{start}"
        )

    @property
    def device(self) -> torch.device:
        return self.rejector.temperature.device

    @property
    def batch_size(self) -> int:
        return self.pipeline.batch_size

    def train(self, mode: bool = True) -> Self:
        """A classifier stays in eval mode, even inside a module that trains."""
        return super().train(False)

    def get_extra_state(self) -> Tensor:
        """The fingerprints belong to the weights, and travel with them in a state dict."""
        return torch.zeros(0, dtype=torch.uint8) if self.seen is None else self.seen

    def set_extra_state(self, state: Tensor) -> None:
        self.seen = state.cpu() if len(state) else None

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves a model. `half` and `double` do nothing: proofs rest on its precision."""

        def moved(tensor: Tensor) -> Tensor:
            result = function(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        with torch.inference_mode(False), repeatable(self.device):
            return super()._apply(moved, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _energies(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if len(images) == 0:
            return images[:, :1].expand(0, len(self.classes)), images.new_zeros(0, dtype=torch.long)
        return self.pipeline.forward(images)

    def _explain(self, images: Tensor, leading: int) -> list[Explanation]:
        with full_precision(flat := images.flatten(1).to(self.device)):
            evidence = self.pipeline.evidence(flat, leading)
        verdict, explanations = self.rejector(evidence.energies, flat), []
        pictures = evidence.pictures.unflatten(2, self.shape).cpu().numpy()
        for row, labels in enumerate(self.classes[evidence.leading.cpu().numpy()].tolist()):
            drawn = zip(labels, evidence.drawing_energies[row].tolist(), pictures[row], strict=True)
            temperature = float(self.rejector.temperature)
            explanations.append(
                Explanation(
                    image=images[row].cpu().numpy(),
                    label=labels[0],
                    confidence=float(verdict.probabilities[row].max()),
                    rejected=bool(verdict.rejected[row]),
                    reconstructions=[Redrawing([name], *rest) for name, *rest in drawn],
                    decisions=[Decision.of(sides, temperature) for sides in evidence.contests[row]],
                )
            )
        return explanations

    def _radii(self, radii: Radii, images: Images) -> NDArray[Any]:
        return self._map(lambda batch: (radii(batch) if len(batch) else batch[:, 0],), images)[0]

    def _map(
        self,
        function: Callable[[Tensor], tuple[Tensor, ...]],
        images: Images,
        *,
        progress: bool = False,
    ) -> list[NDArray[Any]]:
        """Apply `function` to any kind of images, a flat batch at a time, and join its results."""
        count, batches = in_batches(images, self.shape, self.batch_size)
        device = self.device
        with torch.inference_mode(), repeatable(device), full_precision(self.rejector.threshold):
            results = [
                [result.cpu() for result in function(next(batches).flatten(1).to(device))]
                for _ in track(range(count), "Classifying", show=progress)
            ]
            return [torch.cat(parts).numpy() for parts in zip(*results, strict=True)]


def _prepare_again(model: Classifier, _: object) -> None:
    with torch.inference_mode(False), repeatable(model.device):
        model.pipeline.prepare()
