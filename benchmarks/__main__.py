"""Regenerate every table and plot of docs/results.md, by running the commands that it gives."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import cyclopts

RESULTS = Path("docs/results.md")


def commands() -> list[str]:
    """In the page's order. Retraining the shipped models is a command of its own."""
    found = re.findall(r"`python -m (benchmarks\.[^`]+)`", RESULTS.read_text("utf-8"))
    listed = dict.fromkeys(" ".join(command.split()) for command in found)
    return [command for command in listed if not command.startswith("benchmarks.retrain")]


def main(
    only: str = "",
    *,
    omniglot: str = "",
    svhn: str = "",
    gtsrb: str = "",
    fashion: str = "fashion-mnist",
    trades: str = "",
) -> None:
    """Run the commands that contain `only`. One whose data you do not name is skipped."""
    paths = {
        "OMNIGLOT": omniglot,
        "SVHN": svhn,
        "GTSRB": gtsrb,
        "FASHION": fashion,
        "TRADES": trades,
    }
    for command in (command for command in commands() if only in command):
        arguments = [paths.get(word, word) for word in shlex.split(command)]
        print(f"\n## {command}" + " (skipped: name its data)" * ("" in arguments), flush=True)
        if "" not in arguments:
            subprocess.run([sys.executable, "-m", *arguments], check=True)


if __name__ == "__main__":
    cyclopts.run(main)
