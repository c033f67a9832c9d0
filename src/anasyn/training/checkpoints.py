"""Checkpoints: everything that a stopped run needs to end as an unbroken one would."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anasyn import processes
from anasyn.classifiers.files import Milestone
from anasyn.errors import AnasynError
from anasyn.files import check_writable, read_tensors, write_tensors

SECONDS_BETWEEN_SAVES = 10.0


class Checkpoint:
    """The checkpoint file of one run, which is known by its data and its settings."""

    def __init__(self, path: Path, data: str, settings: Mapping[str, Any]) -> None:
        """Refuse at once a file that another run left there, even if no update would read it."""
        check_writable(path)
        self.path = path
        self.identity: dict[str, Any] = {"data": data, "settings": json.loads(json.dumps(settings))}
        self.earlier_seconds = 0.0
        """What the updates took in the runs that this one continues."""
        if saved := self._read():
            self._check_identity(saved[0])
            self.earlier_seconds = saved[0].get("seconds", 0.0)
        self.started_at = self.saved_at = time.monotonic()

    def restore(
        self, network: nn.Module, optimiser: torch.optim.Optimizer, history: list[Milestone]
    ) -> int:
        """Load the saved state, if there is one, and return the number of finished rounds."""
        self.started_at = time.monotonic()
        if (saved := self._read()) is None:
            return 0
        header, tensors = saved
        weights: dict[str, Tensor] = {}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            owner, name = key.split("/")
            (weights if owner == "network" else moments[int(owner)])[name] = tensor
        network.load_state_dict(weights)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        history[:] = map(Milestone._make, header["history"])
        return int(header["rounds"])

    def save_if_due(
        self,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        rounds: int,
        history: list[Milestone],
        *,
        last: bool,
    ) -> None:
        """The `last` round is always saved: calibration, which follows, can be slow."""
        if not last and time.monotonic() - self.saved_at < SECONDS_BETWEEN_SAVES:
            return
        owners = {"network": network.state_dict()} | optimiser.state_dict()["state"]
        tensors = {
            f"{owner}/{name}": tensor
            for owner, state in owners.items()
            for name, tensor in state.items()
        }
        seconds = self.earlier_seconds + time.monotonic() - self.started_at
        header = self.identity | {"rounds": rounds, "seconds": seconds, "history": history}
        write_tensors(self.path, "checkpoint", header, tensors)
        self.saved_at = time.monotonic()

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        return processes.from_main(
            lambda: read_tensors(self.path, "checkpoint") if os.path.lexists(self.path) else None
        )

    def _check_identity(self, header: Mapping[str, Any]) -> None:
        theirs, ours = header["settings"], self.identity["settings"]
        changed = [
            f"{name} was {theirs.get(name)!r}, is {value!r}"
            for name, value in ours.items()
            if theirs.get(name) != value
        ]
        if header["data"] != self.identity["data"]:
            cause = "other data"
        elif changed:
            cause = f"other settings ({'; '.join(changed[:3])})"
        else:
            return
        raise AnasynError(
            f"The checkpoint {self.path} comes from {cause}. "
            "Delete it to start again, or write to another path."
        )
