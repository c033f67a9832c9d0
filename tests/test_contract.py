"""The contract of every classifier. A new method joins it through `conftest.METHODS`."""

import pickle
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, shapes, trained

import anasyn

IMAGES, LABELS = shapes(4, seed=1)
X = torch.from_numpy(IMAGES)


def global_random_state():
    numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    return torch.get_rng_state().tolist(), numpy_state, random.getstate()


def test_learns(model):
    assert (model.predict(IMAGES) == LABELS).mean() >= 0.9


def test_another_batch_changes_logits_only_by_rounding(model):
    together = model(X)
    assert together.equal(model(X))
    apart = torch.cat([model(part) for part in X.split([1, 4, 11])])
    torch.testing.assert_close(apart, together, rtol=1e-3, atol=1e-3)


def test_another_process_gives_the_same_logits(tmp_path):
    for name in METHODS:
        trained(name).save(tmp_path / name)
    np.save(tmp_path / "x.npy", IMAGES)
    script = (
        "import sys, anasyn, numpy as np, torch\n"
        "x = torch.from_numpy(np.load('x.npy'))\n"
        "np.savez('out.npz', **{name: anasyn.load(name)(x).numpy() for name in sys.argv[1:]})"
    )
    subprocess.run([sys.executable, "-c", script, *METHODS], cwd=tmp_path, check=True)
    for name, logits in np.load(tmp_path / "out.npz").items():
        np.testing.assert_array_equal(logits, trained(name)(X).numpy())


@pytest.mark.parametrize("name", METHODS)
def test_global_random_state_is_neither_read_nor_changed(name, tmp_path):
    logits = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = global_random_state()
        model = anasyn.fit(IMAGES, LABELS, replace(METHODS[name], updates=3), progress=False)
        model.save(tmp_path / "model")
        logits.append(anasyn.load(tmp_path / "model")(X))
        assert global_random_state() == before
    assert logits[0].equal(logits[1])


def test_is_frozen_and_works_in_every_grad_mode(model):
    expected = model(X)
    torch.nn.Sequential(model).train()
    assert not any(module.training for module in model.modules())
    assert not any(weight.requires_grad for weight in model.parameters())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert model(X.clone()).equal(expected)
    assert model(X.clone().requires_grad_()).equal(expected)


def test_torch_func_gives_the_gradient_that_autograd_does(model):
    def margin(images):
        return model(images)[:, :2].diff().sum()

    x = X[:2].clone().requires_grad_()
    (expected,) = torch.autograd.grad(margin(x), x)
    assert (torch.func.grad(margin)(X[:2]) - expected).norm() < 1e-3 * expected.norm()


def test_logits_are_finite_and_their_argmax_is_the_prediction(model):
    odd = torch.stack([torch.zeros_like(X[0]), torch.ones_like(X[0]), 1 - X[0]])
    images = torch.cat([X, odd])
    logits, result = model(images), model.classify(images)
    assert logits.shape == (len(images), 4)
    assert logits.isfinite().all()
    assert model.classes[logits.argmax(1)].tolist() == model.predict(images).tolist()
    assert result.labels.tolist() == model.predict(images).tolist()
    np.testing.assert_allclose(result.probabilities.sum(1), 1, rtol=1e-5)


def test_the_most_probable_class_is_the_prediction_even_for_noise(model):
    result = model.classify(np.random.default_rng(0).random((30, 8, 10)).round())
    assert (model.classes[result.probabilities.argmax(1)] == result.labels).all()


@pytest.mark.parametrize("name", ["eabs-photo", "abs-binary", "atlas", "atlas-shapes"])
def test_a_state_dict_brings_all_of_another_model(name):
    other = anasyn.fit(*shapes(seed=2), replace(METHODS[name], updates=2), progress=False)
    model = trained(name)
    other = anasyn.Classifier(replace(model.saved(), weights=other.saved().weights), model.device)
    other.seen, other.rejector.temperature[...] = None, 9
    other.load_state_dict(model.state_dict())
    assert other(X).equal(model(X))
    assert other.saved().to_bytes() == model.saved().to_bytes()


@pytest.mark.parametrize(
    "name", ["eabs-photo", "abs-paper", "latent", "tree", "atlas-photo", "atlas-shapes"]
)
def test_no_precision_of_the_user_changes_a_model(name, request, tmp_path):
    def answers(model):
        x = X.clone().requires_grad_()
        (gradient,) = torch.autograd.grad((logits := model(x))[:, 0].sum(), x)
        picture = model.explain(IMAGES[:1])[0].reconstructions[0].picture
        return logits.tolist(), gradient.tolist(), picture.tolist(), len(model.samples(1))

    trained(name).save(tmp_path / "model")
    expected, model = answers(trained(name)), anasyn.load(tmp_path / "model")
    assert answers(model.half()) == answers(model.double()) == expected
    with torch.inference_mode():
        model.to("cpu")
    assert answers(model) == expected
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert answers(anasyn.load(tmp_path / "model")) == expected
    assert len(anasyn.fit(IMAGES, LABELS, replace(METHODS[name], updates=1)).predict(X)) == len(X)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_small_step_along_the_gradient_lowers_the_margin_to_any_class(model, rank):
    x = X.clone().requires_grad_()
    logits = model(x)
    contenders = logits.argsort(descending=True)[:, [rank, 0]]
    before = logits.gather(1, contenders).diff()
    (gradient,) = torch.autograd.grad(before.sum(), x)
    # Behind a threshold, a step must carry some pixel across it.
    steps = [0.25] if getattr(model.config, "binary", False) else np.linspace(0, 0.02, 4)[1:]
    path = [(X - step * gradient.sign()).clamp(0, 1) for step in steps]
    after = torch.cat([model(some).gather(1, contenders).diff() for some in path], dim=1)
    assert (after.diff(prepend=before).median(dim=1).values < 0).all()
    # An energy jumps where its search moves to another start, which may undo one image's fall.
    assert (after[:, -1:] >= before).sum() <= (1 if model.pipeline.searches_latents else 0)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("classes", "channels", "size"), [(2, 3, (13, 6)), (3, 1, (5, 19))])
def test_any_classes_colours_and_sizes(name, classes, channels, size):
    images, labels = shapes(3, classes, channels, *size)
    model = anasyn.fit(images, labels, replace(METHODS[name], updates=2), progress=False)
    for count in (0, 1, 5):
        assert model(torch.from_numpy(images[:count])).shape == (count, classes)
        assert model.predict(images[:count]).shape == (count,)
        assert model.classify(images[:count]).probabilities.shape == (count, classes)


def test_predict_works_through_bounded_batches(model, monkeypatch):
    expected, sizes, answers = model.predict(IMAGES), [], model.pipeline.answers
    monkeypatch.setattr(model.pipeline, "values_at_once", 5 * model.shape.pixels)
    monkeypatch.setattr(model.pipeline, "answers", lambda x: sizes.append(len(x)) or answers(x))
    assert model.predict(IMAGES).tolist() == expected.tolist()
    assert sizes == [5, 5, 5, 1]


def test_saving_and_loading_changes_nothing(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = anasyn.load(tmp_path / "model.safetensors")
    assert loaded(X).equal(model(X))
    assert (loaded.config, loaded.saved().calibration) == (model.config, model.saved().calibration)
    np.testing.assert_array_equal(loaded.classes, model.classes, strict=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_an_image_that_no_class_can_redraw_gets_a_flat_answer(model):
    result = model.classify(np.concatenate([IMAGES, np.indices((1, 1, 8, 10)).sum(0) % 2]))
    assert result.rejected[:-1].mean() < 0.1
    assert result.rejected[-1]
    assert result.confidence[-1] < 0.3
    assert np.median(result.confidence[:-1]) > 0.7


def test_an_explanation_shows_the_drawing_that_won(model):
    result = model.classify(IMAGES)
    for row, explanation in enumerate(model.explain(IMAGES, leading=2)):
        winner, rival = explanation.reconstructions
        assert winner.classes == [explanation.label] == [result.labels[row]]
        assert winner.energy == pytest.approx(result.energies[row].min(), rel=1e-5)
        assert winner.picture.shape == model.shape
        assert rival.classes != winner.classes
    errors = [
        [np.square(e.image - r.picture).sum() for r in e.reconstructions]
        for e in model.explain(IMAGES)
    ]
    assert (np.argmin(errors, axis=1) == 0).mean() >= 0.9
    assert model.explain(IMAGES[:0]) == []
    assert {name for samples in model.samples(2) for name in samples.classes} == set(LABELS)
