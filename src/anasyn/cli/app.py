"""The entry point."""

import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NoReturn

from cyclopts import App, CycloptsError

import anasyn
from anasyn.cli.learning import check, compare, splits, train
from anasyn.cli.using import calibrate, evaluate, explain, export, predict
from anasyn.errors import AnasynError

app = App(
    name="anasyn",
    help="Robust generative image classifiers.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
COMMANDS: list[Callable[..., None]] = [
    *(check, train, predict, explain, evaluate, calibrate),
    *(compare, splits, export),
]
for place, command in enumerate(COMMANDS):
    app.command(command, sort_key=place)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Joining other processes imports torch, which `--help` should not wait for.
        with anasyn.distributed() if "TORCHELASTIC_RUN_ID" in os.environ else nullcontext():
            app(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Stopped. A command that saves its progress continues if run again.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        _abandon_stdout()
        sys.exit(141)
    except (AnasynError, CycloptsError) as error:
        _fail(str(error))
    except OSError as error:
        if error.filename is None:
            _abandon_stdout()
        _fail(f"{error.filename or 'Cannot write the output'}: {error.strerror or error}.")
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError, on any device.
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise
        _fail("There is not enough memory. Try a smaller --size, or smaller settings.")


def _fail(message: str) -> NoReturn:
    from anasyn.progress import notify

    notify(f"error: {message}")
    sys.exit(2)


def _abandon_stdout() -> None:
    """Otherwise Python tries again to write what is left as it exits, and complains."""
    with suppress(OSError):
        sys.stdout.close()
