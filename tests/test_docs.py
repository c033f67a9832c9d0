"""The manual's examples run, with training cut short, and its links lead somewhere."""

import re
import runpy
import shlex
from dataclasses import replace

import pytest
from conftest import ROOT, examples_in, shapes, write_pictures

from anasyn.training import autoencoders, calibration, lens, loop, subspace, trials

PAGES = ["README.md", *sorted(path.name for path in (ROOT / "docs").glob("*.md"))]


@pytest.fixture
def workplace(brief_attacks, tmp_path, monkeypatch):
    """The files that the examples name."""
    *_, last = write_pictures(tmp_path / "pictures", *shapes())
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "first.png").write_bytes(last.read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibration, "ENOUGH_HELD_OUT", 0)
    monkeypatch.setattr(trials, "MIN_JUDGED", 1)
    for module in (autoencoders, lens, subspace):
        monkeypatch.setattr(
            module,
            "optimise",
            lambda *a, **k: loop.optimise(*a[:3], replace(a[3], updates=3), *a[4:], **k),
        )


@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p, "(?:sh|python)")])
def test_the_examples_run(page, workplace, run):
    for line in "".join(examples_in(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        code, _, errors = run(*arguments)
        assert (program, code) == ("anasyn", 0), errors
    names = {}
    for code in examples_in(page, "python"):
        if "onnxruntime" not in code:  # test_deployment runs that one, without torch
            exec(code, names)


def test_the_demo_rejects_its_strangers_and_rests_on_enough_images(workplace, tmp_path, capsys):
    (folder := tmp_path / "demo").mkdir()
    runpy.run_path(ROOT / "demo.py")["demonstrate"](folder)
    printed = "".join(capsys.readouterr())
    counts = re.findall(r"(?:of|on) ([\d,]+) (?:images|fell|resisted|were)", printed)
    assert len(counts) > 5 and min(int(count.replace(",", "")) for count in counts) >= 100
    assert printed.count("none of these (") == 2
    assert (folder / "report" / "report.html").exists()


def test_the_readme_repeats_the_results():
    def rows(path):
        """Of the tables, without their intervals."""
        lines = re.sub(r" \([\d.-]+\)", "", path.read_text("utf-8")).splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines]

    measured = [
        [row[1], *row[3:6], *row[7:]] for row in rows(ROOT / "docs/results.md") if len(row) == 10
    ]
    repeated = [row[2:] for row in rows(ROOT / "README.md") if len(row) == 9 and "`" in row[2]]
    assert repeated
    assert [row for row in repeated if row not in measured] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
