import os

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import OLD, shapes, trained

import anasyn
from anasyn import AnasynError
from anasyn.api.loading import SHIPPED
from anasyn.configs import CONFIGS
from anasyn.files import read_tensors, write_tensors
from anasyn.specs import ChartsSpec, NetworkSpec, SearchSpec


@pytest.fixture
def path(tmp_path):
    trained("abs").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_header_describes_the_model(path):
    header, tensors = read_tensors(path, "model")
    assert not any("encoders" in name for name in tensors)
    assert (header["format"], header["method"]) == (3, "abs")
    assert [name for name, value in header["config"].items() if value is None] == ["attack"]
    assert header["classes"]["values"] == ["bar", "dot", "frame", "post"]
    assert header["shape"] == {"channels": 1, "height": 8, "width": 10}


@pytest.mark.parametrize("name", ["eabs-photo", "latent", "atlas-photo"])
def test_the_file_records_every_constant(name):
    blueprint = trained(name).pipeline.blueprint
    kinds = [ChartsSpec] if "atlas" in name else [NetworkSpec, SearchSpec]
    needed = {name for kind in kinds for name in vars(blueprint.spec(kind))}
    assert needed <= {*vars(blueprint.config), *blueprint.constants}
    for old in OLD.glob(f"format-2/{name}*.safetensors"):
        migrated = anasyn.load(old).pipeline.blueprint
        unused = {"binary", "regulariser", "shallow_latent_size"}
        assert needed - unused <= {*vars(migrated.config), *migrated.constants}


@pytest.mark.parametrize("source", ["today's", "format 2"])
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("abs", "format", 4, "newer model format 4"),
        ("abs", "format", "3", "damaged"),
        ("abs", "method", "future", "no method 'future'"),
        ("abs", "shape.channels", 3, "damaged"),
        ("abs", "shape.height", 10**6, "damaged"),
        ("abs", "calibration", None, "damaged"),
        ("abs", "calibration.temperature", 0, "temperature"),
        ("abs", "calibration.temperature", float("nan"), "temperature"),
        ("abs", "calibration.threshold", "high", "threshold"),
        ("abs", "calibration.threshold", float("nan"), "threshold"),
        ("abs", "calibration.scales", [1.0], "scales"),
        ("abs", "calibration.scales", [1.0, -1.0, 1.0, 1.0], "scales"),
        ("abs", "classes.values", ["a", "b", "a", "c"], "not distinct"),
        ("abs", "classes.values", ["a", "b", 1, "c"], "one type"),
        ("abs", "classes.values", ["a", "b", "c"], "damaged"),
        ("abs", "classes.dtype", "|O", "dtype"),
        ("abs", "preparation.resample", "NEAREST", "preparation"),
        ("abs", "config.steps", 10**9, "steps"),
        ("abs", "config.bank", 10**9, "past the limit"),
        ("abs", "config.width", 10**9, "does not fit"),
        ("abs", "config.latent_size", 10**9, "latent_size"),
        ("abs", "config.prior_weight", None, "prior_weight"),
        ("atlas", "config.charts", 10**9, "does not fit"),
    ],
)
def test_an_edited_header_is_refused(source, name, place, value, message, path):
    trained(name).save(path)
    header, weights = read_tensors(
        path if source == "today's" else OLD / "format-2" / f"{name}.safetensors", "model"
    )
    *owners, key = place.split(".")
    (header[owners[0]] if owners else header)[key] = value
    write_tensors(path, "model", header, weights)
    with pytest.raises(AnasynError, match=rf"model\.safetensors.*{message}"):
        anasyn.load(path)


def test_a_device_that_fails_is_not_called_a_damaged_file(path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    monkeypatch.setattr(anasyn.Classifier, "to", fail)
    with pytest.raises(AnasynError, match=r"cannot run on meta \(CUDA out of memory.\)"):
        anasyn.load(path, device="meta")


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AnasynError, match="truncated"):
        anasyn.load(path)


@pytest.mark.parametrize(
    "old", sorted(OLD.glob("*/*.safetensors")), ids=lambda old: f"{old.parent.name}-{old.stem}"
)
def test_a_released_models_file_gives_its_answers_still(old, path):
    """The files and their answers were written by the releases themselves."""
    answers = {
        k.split("/")[1]: v
        for k, v in np.load(old.with_name("answers.npz")).items()
        if k.startswith(f"{old.stem}/")
    }
    anasyn.load(old).save(path)
    for model in (anasyn.load(old), anasyn.load(path)):
        images = shapes(2, channels=model.shape.channels, seed=1)[0]
        images[-1] = np.indices((8, 10)).sum(0) % 2
        result = model.classify(images)
        np.testing.assert_allclose(result.energies, answers["energies"], rtol=1e-3, atol=2e-3)
        np.testing.assert_allclose(result.probabilities, answers["probabilities"], atol=2e-3)
        assert result.rejected.tolist() == answers["rejected"].tolist()
        for norm in model.pipeline.certified_norms:
            np.testing.assert_allclose(model.certify(images, norm), answers[norm], rtol=1e-5)
        assert (model.seen is None) == (old.parent.name == "format-1")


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
