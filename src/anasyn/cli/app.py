"""The entry point."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext

from cyclopts import App, CycloptsError

import anasyn
from anasyn.cli.learning import compare, splits, train
from anasyn.cli.using import evaluate, explain, export, predict
from anasyn.errors import AnasynError

app = App(
    name="anasyn",
    help="Robust generative image classifiers.",
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
COMMANDS: list[Callable[..., None]] = [train, predict, explain, evaluate, compare, splits, export]
for place, command in enumerate(COMMANDS):
    app.command(command, sort_key=place)


def main(arguments: list[str] | None = None) -> None:
    try:
        # Joining a team imports torch, which `--help` should not wait for.
        with anasyn.distributed() if "TORCHELASTIC_RUN_ID" in os.environ else nullcontext():
            app(arguments, print_error=False, exit_on_error=False)
    except (AnasynError, CycloptsError) as error:
        from anasyn.progress import notify

        notify(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. A command that saves its progress continues if run again.", file=sys.stderr)
        sys.exit(130)
