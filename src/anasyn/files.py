"""Writes that lose nothing, and the safetensors container that models and checkpoints share.

Of several processes on one job, only the first touches any file here.
"""

import hashlib
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from anasyn import processes
from anasyn.errors import AnasynError

PathLike = str | os.PathLike[str]


def is_stream(path: Path) -> bool:
    """True for a pipe, a device or our own redirected output: those are never replaced."""
    with suppress(OSError):
        status = path.stat()
        special = not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
        return special or any(os.path.samestat(status, os.fstat(number)) for number in (1, 2))
    return False


def check_writable(path: Path) -> None:
    """Fail now, not after an hour's work, if `write_atomically(path, ...)` could not succeed."""
    if processes.is_main_process() and not is_stream(path):
        with _writing(path):
            if stat.S_ISDIR(_mode(path) or 0):
                raise AnasynError(f"Cannot write {path}: it is a folder. Name a file.")
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as write:
        write(content)


@contextmanager
def replacing(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Write a file in parts. Whatever happens, it holds either its old content or all the new.

    A file that is replaced keeps its mode, and a stream is written to.
    """
    if not processes.is_main_process():
        yield lambda _: None
        return

    def write(content: bytes) -> None:
        with _writing(path):
            file.write(content)
            file.flush()

    def close() -> None:
        with _writing(path):
            file.close()

    with ExitStack() as stack:
        with _writing(path):
            mode, target = _mode(path), path.resolve()
            partial = None if is_stream(path) else target.with_name(f".{uuid.uuid4().hex}.partial")
            if partial:
                stack.callback(partial.unlink, missing_ok=True)
            file = partial.open("xb") if partial else path.open("ab")
            stack.callback(close)
            if partial and mode is not None:
                partial.chmod(stat.S_IMODE(mode))
        yield write
        if partial:
            with _writing(path):
                os.fsync(file.fileno())
                file.close()
                partial.replace(target)


def remove(path: Path) -> None:
    if processes.is_main_process():
        path.unlink(missing_ok=True)


class OutputFolder:
    """A folder in which anasyn chooses the names, and so replaces only what it wrote itself.

    A hidden file there lists the checksum of all that was written, so a file that the user has
    edited since counts as theirs.
    """

    RECORD = ".anasyn-written"

    def __init__(self, path: PathLike, *names: str) -> None:
        """Create the folder, and fail now if files of these names could not be written in it."""
        self.path = Path(path)
        if processes.is_main_process():
            with _writing(self.path):
                for name in names:
                    self._check_replaceable(name)
                self.path.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.path).close()

    def write(self, name: str, content: bytes) -> None:
        if processes.is_main_process():
            with _writing(self.path / name):
                self._check_replaceable(name)
                # The record comes first, so that a stop between the two leaves no unknown file.
                with (self.path / self.RECORD).open("a", encoding="utf-8") as record:
                    record.write(_entry(name, content))
            write_atomically(self.path / name, content)

    def _check_replaceable(self, name: str) -> None:
        file, record = self.path / name, self.path / self.RECORD
        if os.path.lexists(file) and not (
            file.is_file()
            and record.is_file()
            and _entry(name, file.read_bytes()) in record.read_text("utf-8")
        ):
            raise AnasynError(
                f"{file} would be replaced, and anasyn has no record of writing it. "
                "Move it away, or choose another folder."
            )


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def _mode(path: Path) -> int | None:
    """None if there is no such file. A link that loops raises OSError."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AnasynError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def encode_tensors(kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """A safetensors file, with `header` as JSON under the metadata key `anasyn.<kind>`."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {f"anasyn.{kind}": json.dumps(header)})


def write_tensors(
    path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    write_atomically(path, encode_tensors(kind, header, tensors))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what `write_tensors` wrote for the same `kind`."""
    if not path.is_file():  # opening a pipe would wait for ever
        raise AnasynError(f"{path} is not an anasyn {kind}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"anasyn.{kind}"])
            names = file.keys()
            return header, {name: file.get_tensor(name).clone() for name in names}
    except KeyError:
        raise AnasynError(f"{path} is a safetensors file, but not an anasyn {kind}.") from None
    except (OSError, safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise AnasynError(f"{path} is truncated, or is not an anasyn {kind} ({error}).") from error
