"""Train the models of a comparison, or find them where a stopped one left them."""

from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch import nn

from anasyn import processes
from anasyn.api.fitting import Fitting
from anasyn.api.loading import load
from anasyn.configs import Config
from anasyn.data.labels import find_classes
from anasyn.data.splits import Split
from anasyn.files import OutputFolder, read_tensors, remove, write_tensors
from anasyn.progress import notify
from anasyn.rivals.cnn import for_seconds, small_cnn, train_cnn
from anasyn.rivals.neighbours import NearestNeighbour
from anasyn.robustness.adapter import Predictor
from anasyn.robustness.audit import Blocks
from anasyn.robustness.threats import Threat
from anasyn.tensors import digest


class Contender(NamedTuple):
    model: Predictor
    training_seconds: float | None
    """Over all stops. None for the user's own module."""


class Contenders:
    """With a `folder`, each leaves a receipt there, which goes when the `blocks` are removed."""

    def __init__(
        self,
        data: Split,
        device: torch.device,
        folder: OutputFolder | None,
        blocks: Blocks,
        progress: bool,
    ) -> None:
        self.data, self.device, self.folder, self.blocks = data, device, folder, blocks
        self.progress, self.digest = progress, data.digest()

    def say(self, line: str) -> None:
        if self.progress:
            notify(line)

    def ours(self, config: Config, seed: int, name: str) -> Contender:
        """`name` is that of its file."""
        path = self.folder.path / name if self.folder else None
        receipt, checkpoint = self._receipt(name), path and Path(f"{path}.checkpoint")

        def identity(path: Path) -> str:
            weights = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
            return digest([weights], (self.digest, config, seed))

        def finished() -> tuple[nn.Module, float] | None:
            if not (path and receipt and receipt.exists() and path.is_file()):
                return None
            header = read_tensors(receipt, "receipt")[0]
            return (load(path), header["seconds"]) if header["identity"] == identity(path) else None

        if earlier := processes.from_main(finished):
            self.say(f"{Path(name).stem} is trained already.")
            return Contender(earlier[0].to(self.device), earlier[1])
        self.say(f"Training {Path(name).stem}.")
        started = perf_counter()
        fitting = Fitting(self.data, config, seed, self.device, checkpoint, progress=self.progress)
        started -= fitting.run.checkpoint.earlier_seconds if fitting.run.checkpoint else 0
        model = fitting.finish()
        seconds = processes.from_main(lambda: perf_counter() - started)
        if self.folder and path and receipt and checkpoint and processes.is_main_process():
            self.folder.write(name, model.saved().to_bytes())
            write_tensors(receipt, "receipt", {"identity": identity(path), "seconds": seconds}, {})
            remove(checkpoint)
        return Contender(model, seconds)

    def cnn(self, name: str, seconds: float, threat: Threat | None, seed: int) -> Contender:
        """The small CNN, trained for so long, and against any `threat`. Its receipt holds it."""
        receipt = self._receipt(f"{name}-seed{seed}")
        header = {"identity": digest((), (self.digest, seconds, threat, seed))}

        def trained() -> nn.Module:
            saved = read_tensors(receipt, "receipt") if receipt and receipt.exists() else None
            if saved and saved[0] == header:
                with torch.device("meta"):
                    network = small_cnn(self.data.shape, len(find_classes(self.data.labels)[0]))
                network.load_state_dict(saved[1], assign=True)
                return network.eval().requires_grad_(False)
            self.say(f"Training {name} for {seconds:,.0f} s.")
            budget = for_seconds(seconds)
            network = train_cnn(self.data, budget, threat, seed=seed, device=self.device)
            if receipt:
                write_tensors(receipt, "receipt", header, network.state_dict())
            return network.cpu()

        return Contender(processes.from_main(trained).to(self.device), seconds)

    def nearest_neighbour(self) -> Contender:
        model = NearestNeighbour(self.data.images, find_classes(self.data.labels)[1])
        return Contender(model.to(self.device), 0.0)

    def _receipt(self, name: str) -> Path | None:
        if self.folder is None:
            return None
        self.blocks.files.append(receipt := self.folder.path / f"{name}.done.checkpoint")
        return receipt
