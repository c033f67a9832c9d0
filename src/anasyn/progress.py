"""Progress bars and notices, always on stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str, *, show: bool) -> Iterable[Item]:
    """Iterate over `items`, behind a progress bar if `show` is set and stderr is a terminal."""
    console = Console(stderr=True)
    if not (show and console.is_terminal):
        return items
    return rich.progress.track(items, description, console=console, transient=True)


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
