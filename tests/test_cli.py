import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from conftest import METHODS, shapes, trained
from PIL import Image

import anasyn
from anasyn.api import comparison, fitting


@pytest.fixture
def folder(tmp_path, shapes_file, monkeypatch):
    """The working folder, with shapes.npz, a model and a picture of each shape."""
    monkeypatch.chdir(tmp_path)
    trained("eabs").save("model")
    for image, label in zip(*shapes(1, seed=1), strict=True):
        Image.fromarray((image[0] * 255).astype(np.uint8)).save(f"{label}.png")
    return tmp_path


def test_train_passes_its_flags_over_the_preset(run, folder):
    flags = "--method abs --preset paper --updates 2 --bank 7 --steps 1 --binary --out new"
    code, out, _ = run("train", "shapes.npz", *flags.split())
    config = anasyn.load("new").config
    assert (code, out) == (0, "")
    assert (config.name, config.decoder, config.bank, config.binary) == ("abs", "paper", 7, True)


def test_a_radius_may_be_a_fraction(run, folder):
    assert run("train", "shapes.npz", "--updates", 0, "--radius", "36/255", "--out", "new")[0] == 0
    assert anasyn.load("new").config.radius == 36 / 255


def test_train_replaces_a_model_only_if_it_is_named(run, folder):
    command = ("train", "shapes.npz", "--updates", 0)
    assert run(*command)[0] == 0
    first = (folder / "shapes-atlas.safetensors").read_bytes()
    assert "shapes-atlas.safetensors exists" in run(*command, "--seed", 1)[2]
    assert (folder / "shapes-atlas.safetensors").read_bytes() == first
    assert run(*command, "--seed", 1, "--out", "shapes-atlas.safetensors")[0] == 0


def test_predict(run, folder):
    records = json.loads(
        run("predict", "model", "dot.png", "bar.png", "--json", "--shortlist", 3)[1]
    )
    assert [(r["file"], r["label"], r["rejected"], r["searches"]) for r in records] == [
        ("dot.png", "dot", False, 3),
        ("bar.png", "bar", False, 3),
    ]
    assert all(0.5 < record["confidence"] <= 1 for record in records)


def test_names_stay_text(run, folder):
    names = ["=SUM(1).png", "[bold]x:smile:.png", "a\x1b[2J.png"]
    for name in names:
        (folder / name).write_bytes((folder / "dot.png").read_bytes())
    out = run("predict", "model", *names)[1]
    assert "[bold]x:smile:.png" in out
    assert "\x1b" not in out
    run("predict", "model", *names, "--out", "out.csv")
    with (folder / "out.csv").open(encoding="utf-8") as file:
        assert [row["file"] for row in csv.DictReader(file)] == ["'=SUM(1).png", *names[1:]]


def test_evaluate(run, folder, brief_attacks):
    command = ("evaluate", "model", "shapes.npz", "--limit", 8, "--attack", "linf:8/255")
    command += ("--shortlist", "all", "--steps", 1)
    summary = json.loads(run(*command, "--attack", "l2:3", "--json", "--out", "audit")[1])
    assert (summary["images"], summary["accuracy"], summary["searches_per_image"]) == (8, 1, 4)
    assert [(a["norm"], a["epsilon"], a["robust_accuracy"]) for a in summary["attacks"]] == [
        ("linf", 8 / 255, 1),
        ("l2", 3, 0),
    ]
    assert json.loads((folder / "audit" / "summary.json").read_text()) == summary
    for picture in ("l2-3-curve.png", "l2-3-examples.png"):
        assert np.asarray(Image.open(folder / "audit" / picture)).std() > 10
    assert "robust accuracy: 100.00% of 8 images (95% interval 67.56% to" in run(*command)[1]


def test_compare(run, folder, brief_attacks, monkeypatch):
    monkeypatch.setattr(comparison, "config_type", lambda name: lambda: METHODS[name])
    command = (
        "compare",
        "shapes.npz",
        "--methods",
        "abs",
        "--limit",
        4,
        "--updates",
        100,
        "--no-rivals",
    )
    code, out, _ = run(*command, "--seeds", 2, "--out", "runs")
    (summary,) = json.loads((folder / "runs" / "comparison.json").read_text())
    assert code == 0
    assert "100.0% ± 0.0" in out
    assert (summary["images"], summary["attacks"][0]["images"]) == (12, 4)
    first, second = (anasyn.load(f"runs/abs-seed{seed}.safetensors") for seed in (0, 1))
    assert not first.rejector.score.weights.equal(second.rejector.score.weights)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.npz", "missing.npz does not exist"),
        ("train shapes.npz --out no/such/model", "Cannot write no/such/model"),
        ("train shapes.npz --out .", "it is a folder"),
        ("train shapes.npz --out shapes.npz", "would overwrite an input"),
        ("train shapes.npz --method svm", "abs, eabs"),
        ("train shapes.npz --rank 0", "rank must be above 0"),
        ("train shapes.npz --latent-size 4", "--latent-size is not a setting of atlas"),
        ("train shapes.npz --preset paper", "atlas has no paper preset"),
        ("train shapes.npz --updates many", "--updates"),
        ("train shapes.npz --attack-radius 8/0", "such as 0.5 or 36/255"),
        ("train shapes.npz --radius 1e999999999", "radius must be"),
        ("evaluate model shapes.npz --attack l2:1e999999999", "l2:1.5"),
        ("train shapes.npz --device cuda:99", "cuda:99 is not available"),
        ("train shapes.npz --flip", "--flip"),
        ("compare shapes.npz --out dot.png", "Cannot write dot.png"),
        ("compare shapes.npz --attack l3:1", "l2:1.5"),
        ("compare shapes.npz --limit 0", "at least 1"),
        ("predict model", "at least one image"),
        ("predict model shapes.npz", "shapes.npz cannot be read as an image"),
        ("predict dot.png dot.png", "not an anasyn model"),
        ("train shapes.npz --size 500", "from 1 to 128"),
        ("train shapes.npz --size big", "HEIGHTxWIDTH"),
        ("explain model dot.png --out why.txt", "must end in .png"),
        ("explain model dot.png --out dot.png", "would overwrite an input"),
        ("export model --out m.onnx", "anasyn train DATA --method atlas --start MODEL"),
        ("predict model dot.png --hedge 2", "not a search setting of eabs"),
        ("evaluate model shapes.npz --attack linf:8", "linf:8/255"),
    ],
)
def test_mistakes_get_a_short_error_before_any_training(command, message, run, folder, monkeypatch):
    monkeypatch.setattr(fitting, "METHODS", None)
    code, out, err = run(*command.split())
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert len(err.splitlines()) <= 2


def test_help_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from anasyn.cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True)
    assert b"--latent-size" in result.stdout


def test_trains_help_puts_the_main_settings_first_and_groups_the_rest_by_method(run):
    text = run("train", "--help")[1]
    words = "--radius ", "Settings of atlas", "--charts", "Settings of tree", "--beam", "of code"
    places = [text.index(word) for word in words]
    assert places == sorted(places)


def test_a_folder_that_a_named_set_hides_is_mentioned(run, folder):
    (folder / "digits").mkdir()
    assert "write ./digits" in run("splits", "digits", "--splits", "naive", "--updates", 1)[2]
