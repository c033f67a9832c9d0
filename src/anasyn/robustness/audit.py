"""An evaluation's folder: finished blocks while it runs, and at the end what others can audit."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from anasyn import processes
from anasyn.files import OutputFolder, read_tensors, remove, write_tensors
from anasyn.robustness.results import Evaluation
from anasyn.robustness.threats import Threat

Block = dict[str, Tensor]


class Blocks:
    """Finished parts of a job, from which it continues after a stop. They need a folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: list[Path] = []

    def resume(self, tasks: Mapping[str, Callable[[], Block]]) -> Iterator[Block]:
        """Each task's block, in order. A key is a digest of all that the block depends on."""
        files = {k: self.folder / f"block-{k}.checkpoint" for k in tasks} if self.folder else {}
        self.files += files.values()
        saved = processes.from_main(
            lambda: {key: read_tensors(f, "block")[1] for key, f in files.items() if f.exists()}
        )
        fresh = processes.share([task for key, task in tasks.items() if key not in saved])
        for key in tasks:
            block = saved.get(key) or next(fresh)
            if key in files and key not in saved:
                write_tensors(files[key], "block", {}, block)
            yield block

    def remove(self) -> None:
        for file in self.files:
            remove(file)


def audit_names(threats: Sequence[Threat]) -> list[str]:
    return ["summary.json", "sample.npz", *(f"{threat.file_stem}.npz" for threat in threats)]


def write_audit(evaluation: Evaluation, folder: OutputFolder) -> None:
    sample = {name: getattr(evaluation, name) for name in ("indices", "labels", "predictions")}
    scores = {} if evaluation.novelty is None else {"novelty": evaluation.novelty}
    unknown = _unknown_arrays(evaluation.unknown)
    contents = [
        json.dumps(evaluation.summary(), indent=2).encode(),
        _npz(sample | scores | unknown),
    ]
    for number, attack in enumerate(evaluation.attacks):
        unknown = _unknown_arrays(evaluation.unknown and evaluation.unknown.attacks[number])
        contents.append(_npz(sample | attack.arrays() | {"robust": attack.robust} | unknown))
    names = audit_names([attack.threat for attack in evaluation.attacks])
    for name, content in zip(names, contents, strict=True):
        folder.write(name, content)


def _unknown_arrays(results: object) -> dict[str, Any]:
    fields = vars(results) if results else {}
    return {f"unknown_{k}": value for k, value in fields.items() if isinstance(value, np.ndarray)}


def _npz(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()
