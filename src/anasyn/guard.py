"""The guard that keeps a command's output away from its input.

A command names its output first, and every reader then reports what it is about to read. So the
guard knows of every input, however it was reached, and holds no list of them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from anasyn.errors import AnasynError


class _Output(NamedTuple):
    path: Path
    resolved: Path
    exists: bool
    is_model: bool


_output: ContextVar[_Output | None] = ContextVar("output", default=None)


@contextmanager
def guarding(out: Path | None, *, is_model: bool = False) -> Iterator[None]:
    """Inside this block, reading anything that `out` would replace or spoil is an error."""
    guarded = _Output(out, Path(os.path.realpath(out)), out.exists(), is_model) if out else None
    token = _output.set(guarded)
    try:
        yield
    finally:
        _output.reset(token)


def reads(path: Path) -> Path:
    """Report a file that is about to be read, and return it."""
    out = _output.get()
    if out and out.exists and path.is_file() and path.samefile(out.path):
        raise AnasynError(f"--out {out.path} would overwrite an input. Choose another path.")
    return path


def reads_data_folder(folder: Path, is_data: Callable[[Path], bool] = lambda path: True) -> None:
    """Report a folder of labelled images: whatever is written there would be read as data too.

    Only a model may lie directly in it, and only under a name that `is_data` does not claim.
    """
    out = _output.get()
    if out is None or not out.resolved.is_relative_to(resolved := folder.resolve()):
        return
    if is_data(out.path) or not out.is_model or out.resolved.parent != resolved:
        raise AnasynError(
            f"The output {out.path} would lie in {folder}, and spoil the data. "
            "Give --out a path outside it."
        )
