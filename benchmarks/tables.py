"""Results as data. Benchmarks write rows to JSON files, from which the manual's tables are made."""

import json
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

RESULTS = Path("benchmarks/results")
DOCS = Path("docs")
PLACE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
"""Where a page shows the table of that name."""


class Table:
    """A row is saved as it arrives, and replaces any with the same first `keys` cells."""

    def __init__(self, name: str, *columns: str, keys: int = 1) -> None:
        self.path, self.columns, self.keys = RESULTS / f"{name}.json", columns, keys
        module = getattr(sys.modules["__main__"].__spec__, "name", "benchmarks")
        self.source = {
            "command": shlex.join(["python", "-m", module, *sys.argv[1:]]),
            "commit": _commit(),
            "hardware": _hardware("cuda" in sys.argv),
        }
        print(_line(columns), flush=True)

    def add(self, *cells: Any, sample: str, budget: str) -> None:
        """`sample` says on what it was measured, and `budget` how much training the model had."""
        row = {"cells": dict(zip(self.columns, map(_rounded, cells), strict=True))}
        row |= self.source | {"sample": sample, "budget": budget}
        rows = self.rows()
        keys = [list(some["cells"].values())[: self.keys] for some in (*rows, row)]
        place = keys.index(keys[-1])
        rows[place : place + 1] = [row]
        write_rows(self.path, rows)
        print(_line(map(_shown, row["cells"].values())), flush=True)

    def rows(self) -> list[dict]:
        return json.loads(self.path.read_text("utf-8")) if self.path.exists() else []


def percent(share: float, interval: tuple[float, float] | None = None, digits: int = 1) -> dict:
    """A cell, perhaps with its 95% interval."""
    value, *ends = (round(100 * float(v), digits) for v in (share, *(interval or ())))
    return {"percent": value, "digits": digits} | ({"interval": ends} if ends else {})


def write_rows(path: Path, rows: list[dict]) -> None:
    """One to a line, so that a change to a result reads well in a diff."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", "utf-8")


def generated(page: str) -> str:
    """The page's text, with each of its tables made afresh."""
    return PLACE.sub(lambda found: f"{found[1]}{_markdown(found[2])}{found[3]}", page)


def _markdown(name: str) -> str:
    rows = json.loads((RESULTS / f"{name}.json").read_text("utf-8"))
    columns = list(dict.fromkeys(column for row in rows for column in row["cells"]))
    lines = [_line(columns), "|---" * len(columns) + "|"]
    lines += [_line(_shown(row["cells"].get(column)) for column in columns) for row in rows]
    runs: dict[tuple[str, ...], list[int]] = {}
    for number, row in enumerate(rows, 1):
        run = tuple(row[key] for key in ("command", "sample", "budget", "hardware", "commit"))
        runs.setdefault(run, []).append(number)
    lines += ["", "<details><summary>How it was measured</summary>", ""]
    for (command, sample, budget, hardware, commit), numbers in runs.items():
        which = f"Row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}: " * (len(runs) > 1)
        lines.append(f"- {which}`{command}`; {sample}; {budget}; {hardware}; commit {commit}.")
    return "\n".join([*lines, "", "</details>", ""])


def _rounded(cell: Any) -> Any:
    if isinstance(cell, float):
        return round(cell) if abs(cell) >= 100 else float(f"{cell:.3g}")
    return cell


def _shown(cell: Any) -> str:
    if isinstance(cell, dict):
        numbers = [f"{v:.{cell['digits']}f}" for v in (cell["percent"], *cell.get("interval", ()))]
        gap = " to " if any(number.startswith("-") for number in numbers) else "-"
        return numbers[0] + f" ({gap.join(numbers[1:])})" * (len(numbers) > 1)
    return "" if cell is None else cell if isinstance(cell, str) else f"{cell:,}"


def _line(cells: Any) -> str:
    return "| " + " | ".join(cells) + " |"


def _commit() -> str:
    def git(*arguments: str) -> str:
        command = ["git", "-C", Path(__file__).parents[1], *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "src", "benchmarks/*.py")
    return (git("rev-parse", "--short", "HEAD") or "unknown") + " with changes" * bool(changed)


def _hardware(gpu: bool) -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    processor = (
        f"{found[1] if found else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    device = torch.cuda.get_device_name() if gpu else f"{processor}, {threads}"
    return f"{device}, torch {torch.__version__.split('+')[0]}"
