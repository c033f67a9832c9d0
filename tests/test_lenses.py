"""No lens stretches a distance, no rounding escapes its bound, and the right lens is chosen."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, shapes, trained
from torch.autograd.functional import jacobian
from torch.nn.init import orthogonal_

import anasyn
from anasyn import AnasynError, Atlas, Preset
from anasyn.classifiers.files import SavedModel
from anasyn.data.images import Shape
from anasyn.data.splits import Split
from anasyn.lenses.layers import Blend, Convolution, Fold, Largest
from anasyn.lenses.trained import TrainedLens
from anasyn.pipelines.assembly import build
from anasyn.specs import Blueprint, LensSpec, TrainingSpec
from anasyn.training import calibration
from anasyn.training.atlas import choose_lens
from anasyn.training.batches import varied
from anasyn.training.run import Run

LENSES = ["atlas-shapes", "atlas-textures", "atlas-linear"]
KINDS = list(itertools.product(["shapes", "textures", "linear"], ["max", "blend"], [False, True]))
IMAGES, LABELS = shapes(2, seed=1)


def randomised(module, seed):
    """With weights far from those of training, which keeps every norm near 1."""
    rng = torch.Generator().manual_seed(seed)
    for weight in module.state_dict().values():
        weight.copy_(torch.randn(weight.shape, generator=rng) + seed % 2)
    return module.requires_grad_(False)


def random_lens(kind, seed, shape):
    lens, pooling, light = kind
    sizes = {"width": 4, "dimensions": 500, "stride": 1 + seed % 3, "min_grid": 1}
    return randomised(
        TrainedLens(LensSpec(lens=lens, pooling=pooling, light=light, **sizes), shape), seed
    )


def stretch_at(function, point):
    """The exact norm of the function's matrix there."""
    matrix = jacobian(lambda x: function(x).flatten(), point, vectorize=True)
    return float(torch.linalg.matrix_norm(matrix.flatten(1), ord=2))


@pytest.mark.parametrize("seed", range(40))
def test_a_convolutions_bound_holds_the_exact_norm_of_its_matrix(seed):
    rng = np.random.default_rng(seed)
    stride, inputs, outputs = map(int, rng.integers(1, 5, 3))
    size = tuple(map(int, rng.integers(stride, 14, 2)))
    layer = randomised(Convolution(inputs, outputs, stride, size), seed).double()
    exact = stretch_at(layer, torch.zeros(1, inputs, *size).double())
    assert exact <= layer.norm_bound(layer.kernel)
    assert min(size) < 4 * stride or exact > 0.75 * layer.norm_bound(layer.kernel)


@pytest.mark.parametrize("size", [(4, 6), (5, 6)])
def test_pooling_is_the_same_with_and_without_gradients(size):
    maps = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    assert Largest()(maps).equal(Largest()(maps.clone().requires_grad_()))


@pytest.mark.parametrize("layer", [Fold(), Blend(), Largest()], ids=str)
@pytest.mark.parametrize("size", [(1, 1), (1, 6), (5, 4), (7, 7)])
def test_no_other_layer_stretches(layer, size):
    maps = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0)).double()
    assert 0.49 < stretch_at(layer, maps) <= 1 + 1e-12


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_an_exact_lens_stretches_nothing_and_a_linear_one_knows_its_matrix(kind):
    for seed, shape in enumerate([Shape(1, 7, 5), Shape(3, 4, 9), Shape(3, 1, 3), Shape(1, 8, 8)]):
        lens = random_lens(kind, seed, shape).exact()
        images = torch.rand(
            40, shape.pixels, generator=torch.Generator().manual_seed(seed)
        ).double()
        assert 0 < stretch_at(lens, images[:1]) <= 1
        points = lens(images)
        assert (torch.pdist(points) <= torch.pdist(images)).all()
        assert lens(images.round()).norm(dim=1).max() <= lens.longest_point()
        if kind[0] == "linear":
            torch.testing.assert_close(points - points[0], (images - images[0]) @ lens.matrix)
        else:
            assert lens.matrix is None


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("contrast", [1, 1e-4])
def test_float32_stays_within_its_bound(kind, contrast):
    exact = random_lens(kind, 1, Shape(3, 21, 18)).exact()
    images = 1 - contrast * torch.rand(50, 3 * 21 * 18, generator=torch.Generator().manual_seed(0))
    points, errors = copy.deepcopy(exact).float().with_errors(images)
    assert ((points - exact(images.double())).norm(dim=1) <= errors).all()
    assert errors.max() < 0.01


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_point_of_a_fine_grid_inside_a_radius_gets_another_answer(kind):
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 18)] * 3)
    lens, pooling, light = kind
    config = Atlas(lens=lens, pooling=pooling, light=light, width=4, likelihood="gain")
    config, ratios = replace(config, charts=2, rank=1, dimensions=3), []
    for seed in range(4):
        blueprint = Blueprint(config, {"stride": 1, "min_grid": 1}, np.arange(3), Shape(1, 1, 3))
        weights = randomised(build(blueprint), 2 * seed).state_dict()
        for name in ("charts.centres", "charts.offsets", "lens.dimming"):
            weights[name].zero_()
        rng = torch.Generator().manual_seed(seed)
        for name, weight in weights.items():  # a lens that loses little, or nothing would be close
            if name.endswith("kernel"):
                weight.zero_()[..., 1, 1] = orthogonal_(weight[..., 1, 1].clone(), 2, rng)
        orthogonal_(weights["lens.axes"], 2, rng)
        model = anasyn.Classifier(SavedModel(blueprint, weights, {}), torch.device("cpu"))
        answers = torch.from_numpy(model.predict(grid[:, None, None]))
        for norm, order in {"l1": 1, "l2": 2, "linf": np.inf}.items():
            distances = torch.cdist(grid[::97].double(), grid.double(), order)
            nearest = distances.masked_fill(answers[::97, None] == answers, np.inf).amin(1).numpy()
            ratios += list(model.certify(grid[::97, None, None], norm) / nearest)
    assert (0.2 if pooling == "max" else 0.05) < max(ratios) <= 1


@pytest.mark.parametrize("name", LENSES)
def test_close_calls_get_the_answer_of_float64(name):
    model = trained(name)
    exact = model.pipeline.solved[torch.float64]
    inner = first = torch.from_numpy(IMAGES).flatten(1).double()
    outer = inner.roll(1, 0)
    for _ in range(35):
        middle = (inner + outer) / 2
        same = exact(middle).argmin(1, keepdim=True) == exact(first).argmin(1, keepdim=True)
        inner, outer = middle.where(same, inner), outer.where(same, middle)
    steps = torch.logspace(-7, -2, 40).double()[:, None, None]
    images = inner.lerp(first, steps).flatten(0, 1).float()
    proved = torch.from_numpy(model.certify(images.view(-1, *model.shape)) > 0)
    assert 0.2 < proved.float().mean() < 0.95
    answers = model(images.view(-1, *model.shape)).argmax(1)
    assert answers[proved].equal(exact(images).argmin(1)[proved])


@pytest.mark.parametrize("name", LENSES)
@pytest.mark.parametrize("attack", ["l2:1.5", "linf:0.25", "l1:6"])
def test_no_attack_of_ours_or_autoattacks_lands_inside_a_radius(name, attack):
    brief = Preset(steps=10, rivals=3, restarts=0, queries=4, checked=1, exhaustive="l2" in attack)
    (result,) = anasyn.evaluate(trained(name), IMAGES, LABELS, [attack], preset=brief).attacks
    assert np.isfinite(result.distances).all()
    assert (result.certificates <= result.distances).all()
    assert np.median(result.certificates / result.distances) > (
        0.6 if "linear" in name and "l2" in attack else 0
    )


def test_dimming_an_image_only_shortens_its_radius():
    model = trained("atlas-shapes")
    bright, dim = model.classify(IMAGES), model.classify(0.3 * IMAGES)
    np.testing.assert_allclose(dim.energies, bright.energies, atol=0.01)
    np.testing.assert_allclose(model.certify(0.3 * IMAGES), 0.3 * model.certify(IMAGES), rtol=1e-3)


def stripes(count, seed):
    """Two orientations of stripes, at any phase: no place in the image tells them apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    phases, lengths = rng.uniform(0, 7, (2, count, 12, 1))
    images = 0.5 + 0.3 * np.sin(phases + (1 + lengths / 7) * np.arange(12))
    rough = rng.uniform(0.2, 0.8, images.shape)
    return np.where(labels[:, None, None], images, rough), labels


def greys(count, seed):
    """Stripes and noise that mean nothing, on two greys."""
    images, _ = stripes(count, seed)
    labels = np.arange(count) // 2 % 2
    return 0.2 * images + 0.2 + 0.3 * labels[:, None, None], labels


@pytest.mark.parametrize(
    ("make", "lenses"), [(stripes, {"textures", "shapes"}), (greys, {"subspace", "linear"})]
)
def test_the_data_chooses_the_lens_and_train_says_why(make, lenses, capsys, monkeypatch):
    monkeypatch.setattr(calibration, "ENOUGH_HELD_OUT", 0)  # no cross-validation
    model = anasyn.fit(*make(400, 0), Atlas(updates=180))
    images, labels = make(100, 1)
    assert model.config.lens in lenses
    assert (model.predict(images) == labels).mean() >= 0.95
    said = capsys.readouterr().err
    assert all(f"--lens {lens}: " in said for lens in ("shapes", "textures", "linear", "subspace"))
    assert f"Chose --lens {model.config.lens}" in said


@pytest.mark.parametrize("lens", ["shapes", "textures"])
def test_a_short_run_does_not_give_up_one_of_two_classes(lens):
    model = anasyn.fit(*stripes(100, 0), Atlas(lens=lens, updates=50), progress=False)
    images, labels = stripes(100, 1)
    assert (model.predict(images) == labels).mean() >= 0.9


@pytest.mark.parametrize("name", LENSES)
def test_a_lens_rejects_noise_and_blank_images(name):
    model = anasyn.fit(*shapes(), replace(METHODS[name], light=False), progress=False)
    noise = np.random.default_rng(0).random((100, 8, 10))
    assert model.classify(noise).rejected.all()
    assert model.classify(0 * noise + noise[:, :1, :1]).rejected.all()


def test_with_a_radius_the_most_proved_is_chosen(capsys):
    model = anasyn.fit(*shapes(100), Atlas(updates=60, radius=1.2))
    assert model.config.lens in ("subspace", "linear")
    assert "% proved" in capsys.readouterr().err


def test_with_an_attack_radius_the_one_that_stands_it_is_chosen(capsys):
    model = anasyn.fit(*shapes(100), Atlas(updates=30, attack_radius=1.2, mirror=False))
    assert (model.config.lens, model.config.radius_weight) in [("linear", 0), ("shapes", 0)]
    assert "% under attack" in capsys.readouterr().err


def test_adversarial_training_ignores_a_faint_mark_that_gives_the_class_away():
    images, labels = shapes(60, classes=2, noise=0.01)
    mark = 0.1 * (-1) ** np.indices((8, 10)).sum(0)
    swapped = np.where(np.arange(120) % 8 < 2, labels[::-1], labels)  # shapes mislead a quarter
    marks = np.where(swapped == "bar", 1, 0)[:, None, None, None] * mark
    images = 0.2 + 0.6 * images

    def follows_mark(radius):
        config = Atlas(lens="linear", updates=100, augment=0.0, attack_radius=radius, rank=3)
        model = anasyn.fit(images + marks, swapped, config, progress=False)
        return (model.predict(images + marks) == swapped)[swapped != labels].mean()

    assert follows_mark(0.0) > 0.9
    assert follows_mark(0.8) < 0.1


@pytest.mark.parametrize(("names", "mirrored"), [(["bar", "frame"], True), (["bar", "dot"], None)])
def test_images_are_mirrored_only_if_every_class_is_symmetric(names, mirrored):
    images, labels = shapes(200)
    data = Split.of(*(some[np.isin(labels, names)] for some in (images, labels)))
    config = Atlas(updates=15, light=False, width=4, radius_weight=0.1)
    run = Run.of(data, config, seed=0, device=torch.device("cpu"))
    assert choose_lens(config, run).mirror is mirrored


def test_clutter_changes_the_corners_and_leaves_the_middle():
    images = torch.rand(50, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    spec = TrainingSpec(updates=1, learning_rate=1.0, augment=0.0, clutter=True)
    cluttered = varied(images, spec, torch.Generator().manual_seed(0), whole_pixels=False)
    changed = (cluttered.view_as(images) - images).abs().gt(1e-4).float().mean((0, 1))
    assert changed[6:14, 6:14].max() == 0
    assert changed[::19, ::19].min() > 0.9


def test_pictures_of_128_pixels_a_side():
    images, labels = shapes(2, channels=3, height=128, width=128)
    model = anasyn.fit(images, labels, replace(METHODS["atlas-shapes"], updates=2), progress=False)
    assert model.certify(images, "linf").shape == (8,)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lens": "shapes", "likelihood": "photo"}, "for the lens subspace"),
        ({"lens": "subspace", "pooling": "max"}, "pooling is for a trained lens"),
        ({"lens": "linear", "dimensions": 81}, "80 features"),
    ],
)
def test_settings_that_do_not_fit_the_lens(settings, message):
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(IMAGES, LABELS, Atlas(**settings))
