"""Run the benchmarks, and make the manual's tables from their results."""

import shlex
import subprocess
import sys

import cyclopts

from benchmarks.commands import COMMANDS
from benchmarks.tables import DOCS, generated

app = cyclopts.App()


@app.command
def run(only: str = "") -> None:
    """Run the commands that contain `only`, and then make the tables. All of them take a day."""
    for command in (command for command in COMMANDS if only in command):
        print(f"\n## {command}", flush=True)
        subprocess.run([sys.executable, "-m", *shlex.split(f"benchmarks.{command}")], check=True)
    tables()


@app.command
def tables() -> None:
    """Write the results in benchmarks/results into the pages that show them."""
    for page in DOCS.glob("*.md"):
        page.write_text(generated(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    app()
