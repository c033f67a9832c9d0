"""`anasyn.fit`."""

from pathlib import Path

import torch

from anasyn.api.devices import Device, choose_device
from anasyn.api.loading import load
from anasyn.api.methods import METHODS
from anasyn.classifiers.base import Classifier
from anasyn.configs import DEFAULT_METHOD, Atlas, Config, config_type
from anasyn.data.datasets import TorchDataset, labelled
from anasyn.data.images import Images
from anasyn.data.labels import Labels
from anasyn.files import PathLike
from anasyn.progress import notify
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
    with torch.inference_mode(False), torch.enable_grad():
        run = Run.of(
            data,
            config,
            seed=int(seed),
            device=choose_device(device),
            checkpoint=None if checkpoint is None else Path(checkpoint),
            progress=progress,
            start=load(config.start) if isinstance(config, Atlas) and config.start else None,
        )
        model = METHODS[type(config)].train(config, run)
        model.seen = data.fingerprints().unique()
    return model
