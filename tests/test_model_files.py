import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import shapes, trained

import anasyn
from anasyn import AnasynError
from anasyn.api.loading import SHIPPED
from anasyn.configs import CONFIGS
from anasyn.files import read_tensors, write_tensors


@pytest.fixture
def path(tmp_path):
    trained("abs").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_header_describes_the_model(path):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["anasyn.model"])
        assert all(name.startswith(("decoders.", "noise", "seen")) for name in file.keys())  # noqa: SIM118
    assert (header["format"], header["method"]) == (2, "abs")
    assert None not in header["config"].values()
    assert header["classes"]["values"] == ["bar", "dot", "frame", "post"]
    assert header["shape"] == {"channels": 1, "height": 8, "width": 10}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "newer model format 3"),
        ({"method": "future"}, "no method 'future'"),
        ({"shape": {"channels": 3, "height": 8, "width": 10}}, "damaged"),
        ({"calibration": None}, "damaged"),
    ],
)
def test_a_header_that_does_not_fit(path, change, message):
    header, weights = read_tensors(path, "model")
    write_tensors(path, "model", header | change, weights)
    with pytest.raises(AnasynError, match=rf"model\.safetensors.*{message}"):
        anasyn.load(path)


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AnasynError, match="truncated"):
        anasyn.load(path)


@pytest.mark.parametrize("name", ["abs", "eabs-paper", "atlas"])
def test_format_1_opens_whole(name, path):
    """It lacks only these settings, the preparation and the fingerprints."""
    trained(name).save(path)
    header, weights = read_tensors(path, "model")
    config = {k: v for k, v in header["config"].items() if k not in ("likelihood", "warp")}
    del header["preparation"], weights["seen"]
    write_tensors(path, "model", header | {"format": 1, "config": config}, weights)
    images = torch.from_numpy(shapes(1)[0])
    assert anasyn.load(path)(images).equal(trained(name)(images))


def test_other_files(path):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(AnasynError, match="not an anasyn model"):
        anasyn.load(path)
    with pytest.raises(AnasynError, match=r"no model file nothing.*mnist-eabs"):
        anasyn.load("nothing")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), AnasynError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, failure, raised):
    def fail(file):
        raise failure

    old, model = path.read_bytes(), trained("eabs")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        model.save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_shipped_models_fit_their_budget():
    assert {"mnist-abs", "mnist-abs-binary", "mnist-eabs"} | {
        f"mnist-{name}" for name in CONFIGS
    } <= SHIPPED.keys()
    assert sum(path.stat().st_size for path in SHIPPED.values()) < 40e6


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_models_classify_mnist(name, mnist):
    images, labels = mnist.test.images[::25], mnist.test.labels[::25]
    assert np.mean(anasyn.load(name).predict(images) == labels) >= 0.97
