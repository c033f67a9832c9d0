"""Progress bars and notices, always on stderr."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 30


def track(items: Sequence[Item], description: str, *, show: bool) -> Iterable[Item]:
    """Iterate over `items`. With `show`, a terminal gets a bar, and a log a line now and then."""
    if not show:
        return items
    console = Console(stderr=True)
    if console.is_terminal:
        return rich.progress.track(items, description, console=console, transient=True)
    return _logged(items, description)


def _logged(items: Sequence[Item], description: str) -> Iterable[Item]:
    logged_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - logged_at > SECONDS_BETWEEN_LINES:
            notify(f"{description}: {done / len(items):.0%}")
            logged_at = time.monotonic()
        yield item


def notify(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
