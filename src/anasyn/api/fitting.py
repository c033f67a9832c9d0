"""`anasyn.fit`."""

from pathlib import Path

import torch

from anasyn.api.devices import Device, choose_device
from anasyn.api.loading import load
from anasyn.classifiers.classifier import Classifier
from anasyn.configs import DEFAULT_METHOD, Config, config_type
from anasyn.data.copies import fingerprints
from anasyn.data.datasets import labelled
from anasyn.data.images import Images
from anasyn.data.labels import Labels
from anasyn.data.splits import Split
from anasyn.data.torch_datasets import TorchDataset
from anasyn.files import PathLike
from anasyn.progress import notify
from anasyn.tensors import repeatable
from anasyn.training.calibration import calibrate
from anasyn.training.methods import METHODS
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
    """
    if method is None and progress:
        notify(f"No method was named, so training {DEFAULT_METHOD}.")
    config = method if isinstance(method, Config) else config_type(method or DEFAULT_METHOD)()
    data = labelled(images, labels, groups=groups)
    path = None if checkpoint is None else Path(checkpoint)
    return Fitting(data, config, int(seed), device, path, progress=progress).finish()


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
            )

    def finish(self) -> Classifier:
        with torch.inference_mode(False), torch.enable_grad(), repeatable(self.run.device):
            model = Classifier(METHODS[type(self.config)](self.config, self.run), self.run.device)
            calibrate(model, self.run)
            model.seen = fingerprints(self.data.images)
        return model
