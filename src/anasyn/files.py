"""Atomic writes, and the safetensors container that models and checkpoints share.

Of several processes on one job, only the first touches any file here.
"""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from anasyn import team
from anasyn.errors import AnasynError

PathLike = str | os.PathLike[str]


def check_writable(path: Path) -> None:
    """Fail now, not after an hour's work, if `write_atomically(path, ...)` could not succeed."""
    if not team.leads():
        return
    try:
        if path.is_dir():
            raise AnasynError(f"Cannot write {path}: it is a folder. Name a file.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def make_folder(path: Path) -> None:
    """Create a folder for results, and fail now if files cannot be written in it."""
    if not team.leads():
        return
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that, whatever happens, it holds either its old or its new content."""
    if not team.leads():
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


def remove(path: Path) -> None:
    if team.leads():
        path.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> AnasynError:
    return AnasynError(f"Cannot write {path}: {error.strerror}. Choose another path.")


def write_tensors(
    path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write tensors, with `header` as JSON under the metadata key `anasyn.<kind>`."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, {f"anasyn.{kind}": json.dumps(header)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what `write_tensors` wrote for the same `kind`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"anasyn.{kind}"])
            names = file.keys()
            return header, {name: file.get_tensor(name).clone() for name in names}
    except KeyError:
        raise AnasynError(f"{path} is a safetensors file, but not an anasyn {kind}.") from None
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise AnasynError(f"{path} is truncated, or is not an anasyn {kind} ({error}).") from error
