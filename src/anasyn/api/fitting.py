"""`anasyn.fit`."""

from collections.abc import Callable
from pathlib import Path

import torch

from anasyn.api.devices import Device, choose_device
from anasyn.api.loading import load
from anasyn.classifiers.classifier import Classifier
from anasyn.classifiers.files import TrainingRecord
from anasyn.configs import DEFAULT_METHOD, Config, config_type
from anasyn.data.copies import fingerprints
from anasyn.data.datasets import labelled
from anasyn.data.images import Images, Shape
from anasyn.data.labels import Labels
from anasyn.data.splits import Split
from anasyn.data.torch_datasets import TorchDataset
from anasyn.files import PathLike
from anasyn.progress import notify
from anasyn.tensors import repeatable
from anasyn.training.calibration import calibrate
from anasyn.training.continuing import validation_seed
from anasyn.training.methods import METHODS
from anasyn.training.monitor import Update
from anasyn.training.run import Run


def fit(
    images: Images | TorchDataset,
    labels: Labels | None = None,
    method: str | Config | None = None,
    *,
    groups: Labels | None = None,
    seed: int = 0,
    device: Device = "cpu",
    checkpoint: PathLike | None = None,
    progress: bool = True,
    on_update: Callable[[Update], object] | None = None,
) -> Classifier:
    """Train a classifier, and calibrate it on a split held out of the same images.

    Args:
        images: uint8, or floats in [0, 1], as NHW, NHWC or NCHW; or paths or PIL images; or a
            torch Dataset of (image, label) pairs.
        labels: One per image, all of one type.
        method: A method's name, or its configuration, such as `anasyn.EABS(latent_size=8)`.
        groups: One per image. Images of one group are all held out for calibration, or none is.
        seed: The same seed, device and thread count give the same model.
        device: Where to train, and where the model stays. `auto` picks the best there is.
        checkpoint: A file that training saves to, and continues from if it exists. It is left in
            place: delete it once the model is saved.
        progress: Show notices and a progress bar on stderr.
        on_update: Is given an `Update` after each update of the final run, and none of a trial's.
    """
    if method is None and progress:
        notify(f"No method was named, so training {DEFAULT_METHOD}.")
    config = method if isinstance(method, Config) else config_type(method or DEFAULT_METHOD)()
    data = labelled(images, labels, starting_shape(config), groups)
    path = None if checkpoint is None else Path(checkpoint)
    fitting = Fitting(data, config, int(seed), device, path, progress=progress, on_update=on_update)
    return fitting.finish()


def starting_shape(config: Config) -> Shape | None:
    """That of the model to start from, if there is one."""
    start = getattr(config, "start", None)
    return load(start).shape if start else None


class Fitting:
    """`fit` in two steps. The first makes every check that needs no training."""

    def __init__(
        self,
        data: Split,
        config: Config,
        seed: int,
        device: Device,
        checkpoint: Path | None,
        *,
        progress: bool = True,
        on_update: Callable[[Update], object] | None = None,
    ) -> None:
        self.data, self.config = data, config
        target, start = choose_device(device), getattr(config, "start", None)
        with torch.inference_mode(False), repeatable(target):
            self.run = Run.of(
                data,
                config,
                seed=seed,
                device=target,
                checkpoint=checkpoint,
                progress=progress,
                start=load(start) if start else None,
                on_update=on_update,
            )

    def finish(self) -> Classifier:
        run = self.run
        with torch.inference_mode(False), torch.enable_grad(), repeatable(run.device):
            model = Classifier(METHODS[type(self.config)](self.config, run), run.device)
            calibrate(model, run)
            model.seen = fingerprints(self.data.images, run.earlier.seen if run.earlier else None)
        history = run.monitor.history if run.monitor else []
        seed = validation_seed(run.earlier, run.seed)
        model.record = TrainingRecord(validation_seed=seed, history=history)
        return model
