"""ONNX export, and the scikit-learn estimator."""

import json
import subprocess
import sys

import numpy as np
import pytest
from conftest import METHODS, NAMES, ROOT, examples_in, shapes, trained
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import anasyn
from anasyn import AnasynError, Atlas
from anasyn.cli.app import main

IMAGES, LABELS = shapes(6, height=8, width=8)
ODD_NAMES = {"atlas": [7, 3, -1, 0], "atlas-photo": ["é", "b c", '"', "猫"]}


@pytest.fixture(scope="module", params=["atlas", "atlas-photo", "atlas-shapes", "atlas-textures"])
def exported(request, tmp_path_factory):
    """A model, its classes in the order of the shapes, and a folder with both of its files."""
    pytest.importorskip("onnxruntime")
    folder, names = tmp_path_factory.mktemp("exported"), ODD_NAMES.get(request.param)
    if names:
        images, _ = shapes(channels=3 if "photo" in request.param else 1)
        model = anasyn.fit(images, names * 12, METHODS[request.param], progress=False)
    else:
        model, names = trained(request.param), NAMES.tolist()
    model.save(folder / "model")
    main(["export", str(folder / "model"), "--out", str(folder / "model.onnx")])
    return model, names, folder


def test_onnx_runtime_opens_the_file_without_a_warning(exported, capfd):
    import onnxruntime

    onnxruntime.InferenceSession(exported[2] / "model.onnx")
    assert capfd.readouterr().err == ""  # it warns of an `arange` that was given no dtype


def test_onnx_gives_what_classify_gives(exported):
    import onnxruntime

    model, _, folder = exported
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()
    for count in (1, 2, 9):
        images = shapes(3, channels=model.shape.channels, seed=1)[0][:count]
        images[1::4] = np.indices((8, 10)).sum(0) % 2
        labels, probabilities, rejected, energies, novelty, radii = session.run(
            None, {"images": images}
        )
        result = model.classify(images)
        assert labels.tolist() == result.labels.tolist()
        assert rejected.tolist() == result.rejected.tolist()
        assert rejected.any() == (count > 1)
        np.testing.assert_allclose(probabilities, result.probabilities, atol=1e-4)
        np.testing.assert_allclose(novelty, result.novelty, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(energies, result.energies, rtol=1e-4)
        proved = model.certify(images)
        assert (radii <= proved).all() and (radii >= 0.5 * proved - 1e-3).all()

    # On a line from one class to another, no radius may reach a point with another answer.
    first, second = shapes(1, channels=model.shape.channels, seed=1)[0][:2]
    ends = np.array([0.0, 1.0])
    for _ in range(4):
        shares = np.linspace(*ends, 50, dtype=np.float32)
        line = first + shares[:, None, None, None] * (second - first)
        labels, radii = session.run(["labels", "radii"], {"images": line})
        gaps = np.linalg.norm((line[:, None] - line.astype(float)).reshape(50, 50, -1), axis=2)
        for answers in (labels, model.predict(line)):
            assert not ((gaps < radii[:, None]) & (labels[:, None] != answers)).any()
        assert len(set(labels)) > 1
        ends = shares[np.argmax(labels != labels[0]) - 1 :][:2]


def test_the_documented_snippet_matches_predict_without_torch(exported, run, tmp_path):
    model, names, folder = exported
    images, _ = shapes(channels=model.shape.channels)
    files = [tmp_path / f"{number}.jpg" for number in range(3)]
    for number, (file, image) in enumerate(zip(files, images, strict=False)):
        exif = Image.Exif()
        exif[0x0112] = [1, 6, 3][number]
        picture = Image.fromarray((255 * image).astype(np.uint8).transpose(1, 2, 0).squeeze())
        picture.resize([(30, 70), (90, 70)][number > 0]).convert("RGB").rotate(
            90 * number, expand=True
        ).save(file, exif=exif)
    (snippet,) = (code for code in examples_in("your-data.md", "python") if "onnxruntime" in code)
    script = "import sys; sys.modules['torch'] = None\n" + snippet
    command = [sys.executable, "-X", "utf8", "-c", script, *files]
    lines = subprocess.check_output(command, cwd=folder, encoding="utf-8").splitlines()
    records = json.loads(run("predict", folder / "model", *files, "--json")[1])
    assert lines == [
        f"{r['file']} {r['label']} {r['confidence']:.3f} {r['rejected']}" for r in records
    ]
    assert [record["label"] for record in records] == names[:3]


def test_the_estimator_in_a_pipeline_on_flat_rows_of_any_scale():
    rows, estimator = 16 * IMAGES.reshape(24, 64), anasyn.Estimator(Atlas(updates=0))
    for model in (estimator, make_pipeline(MinMaxScaler(), estimator)):
        assert cross_val_score(model, rows, LABELS, cv=2, error_score="raise").min() >= 0.9
    with pytest.raises(NotFittedError):
        clone(estimator.fit(rows, LABELS)).predict(rows)
    assert estimator.classes_[estimator.predict_proba(rows).argmax(1)].tolist() == LABELS.tolist()
    with pytest.raises(AnasynError, match="another scale"):
        estimator.predict(16 * rows)
    levels = (255 * IMAGES).astype(np.uint8)
    with pytest.raises(AnasynError, match="another scale"):
        clone(estimator).fit(levels, LABELS).predict(levels / 255)
    with pytest.raises(AnasynError, match="image_shape"):
        estimator.fit(rows[:, :60], LABELS)


def test_a_grid_search_over_a_methods_settings():
    grid = {"estimator__method__rank": [1, 3], "estimator__method__updates": [0]}
    search = GridSearchCV(make_pipeline(anasyn.Estimator()), grid, cv=2, error_score="raise")
    best = search.fit(IMAGES, LABELS).best_estimator_[-1]
    assert best.model_.config.rank == search.best_params_["estimator__method__rank"]
    assert best.get_params()["method__updates"] == 0
    assert search.best_score_ >= 0.9
