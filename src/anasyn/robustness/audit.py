"""An evaluation's folder: finished blocks while it runs, and at the end what others can audit."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from anasyn.files import make_folder, read_tensors, write_atomically, write_tensors
from anasyn.robustness.results import Evaluation, Robustness

Block = dict[str, Tensor]


class Folder:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.blocks: list[Path] = []
        if path:
            make_folder(path)

    def resume(self, key: str, compute: Callable[[], Block]) -> Block:
        """The block saved under `key`, a digest of all that it depends on; or else a new one."""
        if self.path is None:
            return compute()
        file = self.path / f"block-{key}.checkpoint"
        self.blocks.append(file)
        if not file.exists():
            write_tensors(file, "block", {}, compute())
        return read_tensors(file, "block")[1]

    def finish(self, evaluation: Evaluation) -> None:
        if self.path is None:
            return
        sample = {name: getattr(evaluation, name) for name in ("indices", "labels", "predictions")}
        _write_arrays(self.path / "sample.npz", sample)
        for attack in evaluation.attacks:
            arrays = attack.arrays() | {"robust": attack.robust}
            _write_arrays(self.path / f"{file_stem(attack)}.npz", sample | arrays)
        summary = json.dumps(evaluation.summary(), indent=2)
        write_atomically(self.path / "summary.json", summary.encode())
        for file in self.blocks:
            file.unlink(missing_ok=True)


def file_stem(attack: Robustness) -> str:
    return str(attack.threat).replace(":", "-")


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_atomically(path, buffer.getvalue())
