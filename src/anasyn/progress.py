"""Progress bars and notices, always on stderr."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TextColumn

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 30


def track(
    items: Sequence[Item], description: str, *, show: bool, status: Callable[[], str] = str
) -> Iterable[Item]:
    """Iterate over `items`. With `show`, a terminal gets a bar, and a log a line now and then."""
    if not show:
        return items
    return (_with_bar if Console(stderr=True).is_terminal else _logged)(items, description, status)


def _with_bar(items: Sequence[Item], description: str, status: Callable[[], str]) -> Iterable[Item]:
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=len(items), status="")
        for item in items:
            yield item
            bar.update(task, advance=1, status=status())


def _logged(items: Sequence[Item], description: str, status: Callable[[], str]) -> Iterable[Item]:
    logged_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - logged_at > SECONDS_BETWEEN_LINES:
            notify(f"{description}: {done / len(items):.0%}, {status()}".removesuffix(", "))
            logged_at = time.monotonic()
        yield item


def notify(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
