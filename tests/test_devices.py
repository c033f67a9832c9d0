"""Every method on a GPU: on a real one where there is one, and otherwise on a pretend one."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, shapes
from pretend_gpu import pretend_gpu

import anasyn
from anasyn.training import loop

BRIEF = anasyn.Preset(steps=1, rivals=1, restarts=1, queries=1, checked=1, exhaustive=False)
NAMES = ["abs", "eabs", "tree", "code", "latent", "atlas"]
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    ("name", "likelihood"),
    [("abs-binary", "pixels"), *itertools.product(NAMES, ["pixels", "photo"])]
    + [(name, "gain") for name in ("atlas-shapes", "atlas-textures", "atlas-linear")],
)
def test_a_method_from_fit_to_save(name, likelihood, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "ROUND", 1)
    photos = likelihood != "pixels"
    changes = {} if "atlas" in name else {"steps": 1, "bank": 8, "warp": 2 * photos}
    config = replace(METHODS[name], updates=2, likelihood=likelihood, **changes)
    channels = 3 if photos else 1
    images, labels = shapes(1, classes=3, channels=channels, seed=1)
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_gpu():
        model = anasyn.fit(*shapes(4, 3, channels), config, device="cuda", progress=False)
        assert model.device.type == "cuda"
        energies = model.classify(images).energies
        assert model.explain(images[:1])[0].label == model.predict(images[:1])[0]
        assert model.samples(1)[0].pictures.shape[2:] == (8, 10)
        (result,) = anasyn.evaluate(model, images, labels, ["l2:1"], preset=BRIEF).attacks
        assert len(result.distances) == 3
        if name == "atlas":
            new, names = shapes(6, channels=channels, seed=2)
            strict = model.calibrate(*shapes(7, 3, channels, seed=3), unknown=new[3::4])
            assert anasyn.evaluate(strict, new, names, ["l2:1"], preset=BRIEF).unknown.attacks
        model.save(tmp_path / "model")
        assert anasyn.load(tmp_path / "model", device="cuda")(
            torch.tensor(images).to("cuda")
        ).is_floating_point()
    on_cpu = anasyn.load(tmp_path / "model").classify(images).energies
    np.testing.assert_allclose(on_cpu.min(1), energies.min(1), rtol=0.02)


def test_the_pretend_gpu_refuses_what_a_real_one_would():
    with pretend_gpu(), pytest.raises(RuntimeError, match="both the CPU and the GPU"):
        torch.ones(2, device="cuda") + torch.ones(2)


@real_gpu
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("name", METHODS)
def test_a_run_on_a_gpu_repeats_exactly(name):
    images, labels = shapes(4, seed=1)
    models = [anasyn.fit(*shapes(), METHODS[name], device="cuda") for _ in range(2)]
    assert models[0].saved().to_bytes() == models[1].saved().to_bytes()
    assert (models[0].predict(images) == labels).mean() >= 0.9
    first, second = (anasyn.evaluate(m, images, labels, ["l2:1"], preset=BRIEF) for m in models)
    np.testing.assert_array_equal(first.attacks[0].examples, second.attacks[0].examples)
