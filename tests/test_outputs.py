"""No command loses or spoils a file of the user's."""

import csv
import json
import os
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import METHODS, shapes, trained, write_pictures

import anasyn
from anasyn import AnasynError
from anasyn.api import comparison, contenders
from anasyn.training import checkpoints

posix = pytest.mark.skipif(os.name != "posix", reason="it needs pipes, modes and links")


@pytest.fixture
def folder(tmp_path, shapes_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained("atlas").save("model")
    files = write_pictures(tmp_path / "pics", *shapes(3, seed=1))
    write_pictures(tmp_path / "table" / "images", *shapes(3, seed=1))
    rows = [f"{file.relative_to(tmp_path / 'pics')},{file.parent.name}" for file in files]
    (tmp_path / "table" / "labels.csv").write_text("\n".join(["file,label", *rows]))
    (tmp_path / "tree.json").write_text('["bar", "dot", "frame", "post"]')
    (tmp_path / "sample.npz").write_bytes(shapes_file.read_bytes())
    for name in ("summary.json", "report.html", "atlas.safetensors", "l2-1-curve.png"):
        (tmp_path / name.split(".")[0]).mkdir()
        (tmp_path / name.split(".")[0] / name).write_text("mine")
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate model sample.npz --out .", "no record of writing"),
        ("evaluate model pics --out summary", "no record of writing"),
        ("evaluate model pics --attack l2:1 --out l2-1-curve", "no record of writing"),
        ("evaluate model pics --out pics/audit", "spoil the data"),
        ("compare pics --out report", "no record of writing"),
        ("compare pics --out atlas", "no record of writing"),
        ("compare pics --out pics", "spoil the data"),
        ("train table --out table/labels.csv", "spoil the data"),
        ("train table/labels.csv --out table/images/bar/0.png", "overwrite an input"),
        ("train pics --out pics/bar/0.png", "spoil the data"),
        ("train pics --out pics/bar/model", "spoil the data"),
        ("train pics --out pics/new.png", "spoil the data"),
        ("train pics --start model --out model", "overwrite an input"),
        ("train pics --method tree --splits tree.json --out tree.json", "overwrite an input"),
        ("splits pics --out pics/tree.png", "spoil the data"),
        ("predict model pics --out pics/bar/0.png", "overwrite an input"),
        ("predict model pics --out model", "overwrite an input"),
        ("export model --out model", "overwrite an input"),
    ],
)
def test_an_output_that_would_cost_a_file_is_refused(command, message, run, folder):
    before = contents(folder)
    code, _, errors = run(*command.split())
    assert (code, contents(folder)) == (2, before)
    assert message in errors.splitlines()[-1]


def test_a_model_may_lie_at_the_top_of_its_data(run, folder, monkeypatch):
    monkeypatch.chdir("pics")
    assert run("train", ".", "--updates", 0)[0] == 0
    assert run("evaluate", "pics-atlas.safetensors", ".")[0] == 0


def test_our_own_results_are_replaced_until_the_user_edits_them(run, folder):
    command = ("evaluate", "model", "pics", "--out", "audit")
    assert run(*command)[0] == run(*command, "--limit", 3)[0] == 0
    assert json.loads((folder / "audit" / "summary.json").read_text())["images"] == 3
    (folder / "audit" / "summary.json").write_text("my notes")
    assert run(*command)[0] == 2
    with pytest.raises(AnasynError, match="no record"):
        anasyn.evaluate(trained("atlas"), *shapes(1, seed=1), out="audit")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_a_replaced_file_keeps_its_mode(mode, run, folder):
    (out := folder / "out.csv").touch(mode)
    assert run("predict", "model", "pics", "--out", out)[0] == 0
    assert stat.S_IMODE(out.stat().st_mode) == mode
    with out.open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["file"].endswith(".png")


@posix
def test_a_pipe_is_written_to(run, folder):
    os.mkfifo(pipe := folder / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    assert run("train", "pics", "--updates", 0, "--out", pipe)[0] == 0
    reader.join(10)
    assert pipe.is_fifo()
    assert b"anasyn.model" in received[0]
    assert not list(folder.glob("*.checkpoint"))


@posix
@pytest.mark.parametrize("command", ["train loop", "train pics --out loop", "compare loop"])
def test_a_link_that_loops(command, run, folder):
    (folder / "loop").symlink_to("loop")
    code, _, errors = run(*command.split())
    assert (code, len(errors.splitlines())) == (2, 1)


def test_another_runs_checkpoint_and_model_are_left_alone(run, folder):
    anasyn.fit(
        *shapes(),
        anasyn.Atlas(updates=1, lens="linear"),
        checkpoint="pics-atlas.safetensors.checkpoint",
    )
    before = contents(folder)
    assert "comes from other data" in run("train", "pics", "--updates", 0)[2]
    assert contents(folder) == before
    (folder / "pics-atlas.safetensors").write_text("finished")
    assert "exists" in run("train", "pics", "--updates", 0)[2]


def test_a_stopped_comparison_continues_and_counts_all_its_time(run, folder, monkeypatch):
    def save_and_stop(self, *arguments, last):
        if "seed1" in self.path.name and not self.earlier_seconds:
            self.started_at -= 1000
            save(self, *arguments, last=True)
            raise KeyboardInterrupt

    save = checkpoints.Checkpoint.save_if_due
    monkeypatch.setattr(checkpoints.Checkpoint, "save_if_due", save_and_stop)
    monkeypatch.setattr(comparison, "config_type", lambda name: lambda: METHODS[name])
    command = "compare pics --methods atlas --updates 51 --limit 1 --seeds 2 --json --no-rivals"
    assert run(*command.split())[0] == 130
    seeds, fitting = [], contenders.Fitting
    monkeypatch.setattr(
        contenders, "Fitting", lambda *a, **k: seeds.append(a[2]) or fitting(*a, **k)
    )
    _, out, errors = run(*command.split())
    assert seeds == [1]
    assert "Continuing from update 50" in errors
    assert json.loads(out)[0]["training_seconds"] > 500
    assert not list(folder.glob("pics-comparison/*.checkpoint"))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_an_output_that_closes_fills_up_or_lacks_letters(folder):
    (folder / "猫.png").write_bytes((folder / "pics/bar/0.png").read_bytes())
    script = """
    $0 -m anasyn predict model 猫.png --out /dev/stdout >> log.csv
    $0 -m anasyn predict model 猫.png > /dev/full; echo $?
    $0 -m anasyn predict model $(yes 猫.png | head -3000) | head -2
    """
    (folder / "log.csv").write_text("earlier\n")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(
        ["sh", "-c", script, sys.executable], capture_output=True, env=environment
    )
    assert result.stdout.split()[0] == b"2"
    assert result.stdout.splitlines()[2].startswith(rb"\u732b.png")
    assert b"No space left" in result.stderr
    assert b"Traceback" not in result.stderr and b"Exception" not in result.stderr
    assert (folder / "log.csv").read_text("utf-8").startswith("earlier\nfile,label")


def test_export_names_a_class_that_is_not_utf8(tmp_path):
    model = anasyn.fit(
        shapes()[0], np.tile(["a", "b", "c", "caf\udce9"], 12), anasyn.Atlas(updates=0)
    )
    with pytest.raises(AnasynError, match="UTF-8"):
        anasyn.export(model, tmp_path / "model.onnx")
