"""Every benchmark runs, at a tiny size, and the manual's tables are those of the results."""

import importlib
import io
import json
import re
import runpy
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from conftest import ROOT, shapes

import anasyn
from anasyn.robustness.presets import PRESETS
from anasyn.search.searcher import Searcher
from anasyn.training import atlas, autoencoders, calibration, lens, loop, sizes, subspace
from benchmarks import common, plain_abs, tables
from benchmarks.commands import COMMANDS

TINY = [
    "ablations no-kl --images 4 --limit 2",
    "against_apgd --model eabs --limit 2 --radius 13",
    "colour coverage --images 2 --bank 10",
    "colour designs",
    "copies mnist",
    "datasets mnist mnist-atlas 'eabs --bank 4' adversarial-cnn --limit 2 --minutes 0.001",
    "latency 3 --calls 1",
    "lenses few mnist/3 --wrong 0.1 --seeds 1 --updates 1",
    "lenses sizes mnist shapes --size 8 --seeds 1",
    "limits charts",
    "memory --model eabs",
    "misleading_gradients quick --limit 2",
    "own_images files --count 10",
    "own_images growth atlas --images 20 --updates 0",
    "own_images many atlas --images 2",
    "own_images rejection atlas --others 3",
    "rejection classes toy/3 --draws 1 --updates 1",
    "rejection rare mnist --few 2 --many 5 --draws 1 --updates 1",
    "rejection subjects mnist --images 3 --updates 1",
    "proofs atlas",
    "retrain mnist-atlas --out .",
    "scaling eabs --classes 3",
    "searches --model eabs",
    "second_day check toy --images 6 --seeds 1",
    "second_day export toy --updates 0",
    "second_day start toy --seeds 1 --updates 0",
    "shared_latent cures --limit 1",
    "shared_latent failure --images 10",
    "speed lenses toy subspace --updates 0",
    "speed shipped atlas",
    "splitting",
    "thesis --updates 1 --images 1",
    "trade_off",
    "trees defaults toy",
    "trees splits",
]


def name_of(command):
    module, *words = command.split()
    has_parts = hasattr(importlib.import_module(f"benchmarks.{module}"), "app")
    return module, *words[:has_parts]


def trains_here(*arguments, process=common.process, **options):
    """A script that trains runs in this process, where training is cut short."""
    flag, script, *rest = map(str, arguments)
    if flag != "-c" or not re.search(r"anasyn\.(fit|check)\(", script):
        return process(*arguments, **options)
    with mock.patch("sys.argv", [flag, *rest]), redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return 1.0, 1.0, output.getvalue().encode()


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """Ten classes of 28x28 images stand in for every data set, and training is cut short."""
    folder, rng = tmp_path_factory.mktemp("benchmarks"), np.random.default_rng(0)
    for name in (
        "mnist",
        "fashion-mnist",
        "omniglot",
        "svhn-resplit",
        "gtsrb-third",
        "hands",
        "steel",
    ):
        images, _ = shapes(
            15, channels=3 if "-re" in name or "-th" in name else 1, height=28, width=28
        )
        x, y = (255 * images).astype(np.uint8), np.arange(60) % 10
        np.savez(folder / name, x_train=x[:50], y_train=y[:50], x_test=x[50:], y_test=y[50:])
    (x_train, y_train), (x_test, y_test) = shapes(3), shapes(16, seed=1)
    np.savez(folder / "toy", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    layers = [(32, 1, 3, 3), (32, 32, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3)]
    layers += [(200, 1024), (200, 200), (10, 200)]
    weights = [rng.normal(0, 0.1, some) for shape in layers for some in (shape, shape[:1])]
    np.savez(folder / "trades-mnist-weights", *weights)
    (folder / "docs" / "pictures").mkdir(parents=True)
    brief = anasyn.Preset(steps=1, rivals=1, restarts=0, queries=1, checked=1, exhaustive=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ANASYN_DATA", str(folder))
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setitem(PRESETS, "quick", brief)
        for owner, name, value in [
            *(
                (m, "optimise", lambda *a, **_: loop.optimise(*a[:3], replace(a[3], updates=0)))
                for m in (autoencoders, lens, subspace)
            ),
            (calibration, "ENOUGH_HELD_OUT", 0),
            (atlas, "choose_lens", lambda config, _: replace(config, lens="subspace")),
            (Searcher, "CURVATURE_SAMPLES", 1),
            (common, "BRIEF", brief),
            (common, "process", trains_here),
            (common, "MIN_SECONDS", 0),
            (sizes, "BANK_BUDGET", 100),
            (sizes, "WARPED_BANK", 1),
            (plain_abs, "BANK", 4),
            (plain_abs, "STEPS", 1),
            *(
                (kind, "published", kind.published | {"bank": 4, "steps": 1})
                for kind in (anasyn.EABS, anasyn.Tree, anasyn.Latent)
            ),
        ]:
            patch.setattr(owner, name, value)
        patch.setattr(
            "concurrent.futures.ProcessPoolExecutor", lambda *a, **k: ThreadPoolExecutor()
        )
        train = common.load_data("mnist").train
        for method in ("atlas", "eabs"):
            anasyn.fit(train.images, train.labels, method).save(method)
        yield folder
    common.load_data.cache_clear()


@pytest.mark.parametrize("command", TINY)
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_benchmark_writes_its_rows_with_their_source(command, workplace, monkeypatch):
    for file in workplace.glob("benchmarks/results/*"):
        file.unlink()
    module, *arguments = shlex.split(command)
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(f"benchmarks.{module}", run_name="__main__", alter_sys=True)
    rows = [
        row for f in workplace.glob("benchmarks/results/*") for row in json.loads(f.read_text())
    ]
    assert rows
    for row in rows:
        assert row["command"] == f"python -m benchmarks.{command}"
        assert all(row[key] for key in ("cells", "commit", "hardware", "sample", "budget"))


def test_no_benchmark_is_left_out():
    assert {name_of(command) for command in COMMANDS} <= {name_of(command) for command in TINY}
    scripts = [
        f.stem for f in (ROOT / "benchmarks").glob("[a-z]*.py") if "__main__" in f.read_text()
    ]
    assert set(scripts) - {"tables"} == {command.split()[0] for command in TINY}


def test_a_model_is_trained_again_once_the_code_has_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ROOT / "src/anasyn/training/loop.py" in common.training_code()
    monkeypatch.setattr(common, "training_code", lambda: [tmp_path / "code.py"])
    trainings = []
    for code in ("first", "first", "second"):
        (tmp_path / "code.py").write_text(code)
        common.cached("model", "recipe", trainings.append)
    assert len(trainings) == 2


def test_the_pages_show_the_results_as_they_stand(monkeypatch):
    monkeypatch.chdir(ROOT)
    pages = [page.read_text("utf-8") for page in tables.DOCS.glob("*.md")]
    assert pages == [tables.generated(page) for page in pages]
    shown = {found[2] for page in pages for found in tables.PLACE.finditer(page)}
    assert shown == {path.stem for path in tables.RESULTS.iterdir()}
