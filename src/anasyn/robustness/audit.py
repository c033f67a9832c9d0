"""An evaluation's folder: finished blocks while it runs, and at the end what others can audit."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from anasyn import team
from anasyn.files import make_folder, read_tensors, remove, write_atomically, write_tensors
from anasyn.robustness.results import Evaluation, Robustness

Block = dict[str, Tensor]


class Folder:
    """With no path, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.blocks: list[Path] = []
        if path:
            make_folder(path)

    def resume(self, tasks: Mapping[str, Callable[[], Block]]) -> Iterator[Block]:
        """Each task's block, in order. A key is a digest of all that the block depends on."""
        files = {key: self.path / f"block-{key}.checkpoint" for key in tasks} if self.path else {}
        self.blocks += files.values()
        saved = team.from_leader(
            lambda: {key: read_tensors(f, "block")[1] for key, f in files.items() if f.exists()}
        )
        fresh = team.share([task for key, task in tasks.items() if key not in saved])
        for key in tasks:
            block = saved.get(key) or next(fresh)
            if key in files and key not in saved:
                write_tensors(files[key], "block", {}, block)
            yield block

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
            remove(file)


def file_stem(attack: Robustness) -> str:
    return str(attack.threat).replace(":", "-")


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_atomically(path, buffer.getvalue())
