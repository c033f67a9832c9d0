"""One wrong certificate outranks every other fault."""

import json

import numpy as np
import pytest
import scipy.optimize
import torch
from conftest import shapes, trained
from PIL import Image

import anasyn
from anasyn import AnasynError, Atlas, Preset
from anasyn.classifiers.files import SavedModel
from anasyn.data.images import Shape
from anasyn.proofs import bounds
from anasyn.proofs.prover import Prover
from anasyn.specs import Blueprint

ORDERS = {"l1": 1, "l2": 2, "linf": np.inf}
KINDS = ["plain", "zero tangents", "equal charts", "long parallel tangents", "same centres"]
KINDS += ["flat", "photo"]
IMAGES, LABELS = shapes(2, seed=1)


def random_atlas(seed, kind="plain", pixels=2, classes=3, each=2, rank=2):
    rng = torch.Generator().manual_seed(seed)
    count, dimensions = classes * each, pixels - (kind == "flat")
    sizes = (
        (count, dimensions),
        (count, rank, dimensions),
        (count,),
        (pixels,),
        (pixels, dimensions),
    )
    centres, tangents, offsets, mean, axes = (
        scale * torch.randn(size, generator=rng)
        for size, scale in zip(sizes, (0.3, 1.5, 0.02, 0.1, 1), strict=True)
    )
    if kind == "zero tangents":
        tangents[::2] = 0
    elif kind == "equal charts":
        for tensor in (centres, tangents, offsets):
            tensor[each] = tensor[0]
    elif kind == "long parallel tangents":
        tangents = 3e4 * tangents[:, :1] + 0.1 * tangents
    elif kind == "same centres":
        centres[:] = 0
    elif kind == "photo":
        centres[:], offsets[:], mean[:] = 0, 0, 0
    weights = {"charts.centres": centres, "charts.tangents": tangents, "charts.offsets": offsets}
    weights |= {"lens.mean": mean + 0.5, "lens.axes": axes}
    likelihood = "photo" if kind == "photo" else "pixels"
    config = Atlas(
        lens="subspace", charts=each, rank=rank, dimensions=dimensions, likelihood=likelihood
    )
    blueprint = Blueprint(config, {}, np.arange(classes), Shape(1, 1, pixels))
    return anasyn.Classifier(SavedModel(blueprint, weights, {}), torch.device("cpu"))


def exact(model):
    atlas = model.pipeline.solved[torch.float64]
    return atlas.lens.mean, atlas.lens.axes, atlas.charts


def as_images(points):
    return torch.as_tensor(points).float()[:, None, None]


def test_energies_are_the_minimum_over_latents():
    model = random_atlas(0, "flat", pixels=6)
    charts, image = model.pipeline.charts, torch.linspace(0, 1, 6).double()
    energies = []
    for centre, tangents, offset in zip(*charts.parameters(), strict=True):
        mean, basis, _ = exact(model)
        system = torch.cat([basis @ tangents.double().T, torch.eye(2)])
        target = torch.cat([image - mean - basis @ centre.double(), torch.zeros(2)])
        latent = torch.linalg.lstsq(system, target).solution
        energies.append((system @ latent - target).square().sum() + offset)
    expected = torch.stack(energies).view(3, 2).amin(1)
    np.testing.assert_allclose(
        model.classify(as_images(image[None])).energies[0], expected, atol=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("pixels", "side"), [(2, 150), (3, 30)])
def test_no_point_of_a_fine_grid_inside_a_radius_gets_another_answer(kind, pixels, side):
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, side)] * pixels)
    ratios = []
    for seed in range(8):
        model = random_atlas(seed, kind, pixels)
        answers = torch.from_numpy(model.predict(as_images(grid)))
        chosen = torch.randperm(len(grid), generator=torch.Generator().manual_seed(seed))[:60]
        for norm, order in ORDERS.items():
            distances = torch.cdist(grid[chosen].double(), grid.double(), order)
            nearest = (
                distances.masked_fill(answers[chosen, None] == answers, np.inf).amin(1).numpy()
            )
            radii = model.certify(as_images(grid[chosen]), norm)
            assert ((radii >= 0) & (radii <= nearest)).all()
            ratios += list(radii / nearest)
    assert max(ratios) > 0.9, "a radius of zero is sound too"


@pytest.mark.parametrize("seed", range(6))
def test_with_one_chart_a_class_the_radius_is_nearly_the_exact_distance(seed):
    model = random_atlas(seed, pixels=12, classes=2, each=1, rank=4)
    images = np.random.default_rng(seed).uniform(-0.5, 1.5, (6, 12)).clip(0, 1).astype(np.float32)
    mean, basis, solved = exact(model)

    def margin(point):
        own, other = solved.energies_of(torch.arange(2), (torch.tensor(point) - mean) @ basis)
        return float(other - own)

    ratios = []
    for image, radius in zip(images.astype(float), model.certify(as_images(images)), strict=True):
        closest = scipy.optimize.minimize(
            lambda point, image=image: np.sum((point - image) ** 2),
            image,
            bounds=[(0, 1)] * 12,
            constraints={"type": "eq", "fun": margin},
            tol=1e-10,
        )
        if closest.success:
            ratios.append(radius / np.sqrt(closest.fun))
    assert max(ratios) <= 1
    assert max(ratios) > 0.95


def test_a_tie_proves_nothing():
    model = random_atlas(0, "equal charts", classes=2, each=1)
    images = as_images(np.random.default_rng(0).random((20, 2)))
    assert all((model.certify(images, norm) == 0).all() for norm in ORDERS)


def near_the_boundary(model):
    """Images whose margins are so small that float32 would get some of them wrong."""
    inner, outer = (
        torch.from_numpy(IMAGES).double(),
        torch.from_numpy(np.roll(IMAGES, 1, 0)).double(),
    )
    mean, basis, solved = exact(model)

    def answers(images):
        points = (images.flatten(1) - mean) @ basis
        return solved.scores(points, solved.along(points)).argmin(0) // solved.each

    first = answers(inner)
    for _ in range(40):
        middle = (inner + outer) / 2
        same = (answers(middle) == first)[:, None, None, None]
        inner, outer = middle.where(same, inner), outer.where(same, middle)
    steps = torch.logspace(-7, -2, 40).double()[:, None, None, None, None]
    images = inner.lerp(torch.from_numpy(IMAGES).double(), steps).flatten(0, 1).float()
    return images, answers(images.double())


@pytest.mark.parametrize("setting", ["default", "bfloat16 products", "autocast", "half weights"])
def test_proved_answers_survive_any_precision_of_the_predictor(setting, request, tmp_path):
    trained("atlas").save(tmp_path / "model")
    model = anasyn.load(tmp_path / "model")
    images, answers = near_the_boundary(model)
    proved = torch.from_numpy(model.certify(images) > 0)
    assert 0.2 < proved.float().mean() < 0.9
    if setting == "bfloat16 products":
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("medium")
    if setting == "half weights":
        model = model.half()
    with torch.autocast("cpu", enabled=setting == "autocast"):
        assert model(images).argmax(1)[proved].equal(answers[proved])


@pytest.mark.parametrize("prefix", ["ONEDNN", "DNNL"])
@pytest.mark.parametrize(("mode", "is_exact"), [("BF16", True), ("STRICT", False)])
def test_float64_is_used_if_onednn_is_told_to_round(prefix, mode, is_exact, monkeypatch):
    model, images = trained("atlas"), torch.from_numpy(IMAGES).flatten(1)
    exact = model.pipeline.solved[torch.float64](images).float()
    monkeypatch.setenv(f"{prefix}_DEFAULT_FPMATH_MODE", mode)
    assert model.pipeline(images).values.equal(exact) == is_exact


@pytest.mark.parametrize("attack", ["l2:1.5", "linf:0.25", "l1:6"])
def test_no_attack_of_ours_or_autoattacks_lands_inside_a_radius(attack):
    brief = Preset(steps=20, rivals=3, restarts=1, queries=20, checked=8, exhaustive=True)
    (result,) = anasyn.evaluate(trained("atlas"), IMAGES, LABELS, [attack], preset=brief).attacks
    assert (result.certificates <= result.distances).all()
    assert (result.certificates > (0.85 if "l2" in attack else 0.3) * result.distances).all()
    assert result.proved_accuracy <= result.robust_accuracy


def test_a_false_certificate_would_be_reported(monkeypatch):
    monkeypatch.setattr(Prover, "radii", lambda _, images, norm: torch.full((len(images),), 9.0))
    (result,) = anasyn.evaluate(trained("atlas"), IMAGES, LABELS, ["l2:1"]).attacks
    assert [check.name for check in result.checks if check.flagged] == ["inside_certificates"]


def test_the_shipped_atlas_is_sound_under_attack(mnist):
    test = mnist.test
    evaluation = anasyn.evaluate(
        anasyn.load("mnist-atlas"), test.images, test.labels, ["l2:1.5"], limit=60
    )
    (result,) = evaluation.attacks
    assert (result.certificates <= result.distances).all()
    assert result.proved_accuracy > 0.7


def test_training_on_the_certificate_raises_it():
    train, test, _ = anasyn.load_data("digits")
    proved = []
    for updates in (0, 100):
        model = anasyn.fit(
            train.images, train.labels, Atlas(lens="subspace", updates=updates, radius=0.5)
        )
        right = model.predict(test.images) == test.labels
        proved.append(np.mean(right & (model.certify(test.images) > 0.5)))
    assert proved[1] > proved[0] + 0.03


def test_the_plain_bound_is_close_to_its_best_multiplier():
    exponents = torch.rand(2, 2000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    slopes = 10 ** (4 * exponents[0] - 2)
    framed = slopes * 10 ** (-4 * exponents[1])
    radii, _ = bounds.plain_radii(bounds.Margins(None, torch.ones_like(slopes), slopes, framed))
    t = 1 + torch.logspace(-1.69, 3, 2000, dtype=torch.float64)[:, None]
    best = ((1 - slopes / t - framed / (t * (t - 1))) / t).amax(0).sqrt()
    assert (radii / best).min() > 0.94


def test_an_atlas_from_a_models_decoders(tmp_path):
    trained("eabs").save(tmp_path / "eabs")
    config = Atlas(start=str(tmp_path / "eabs"), updates=0)
    model, clusters = (anasyn.fit(*shapes(), c) for c in (config, Atlas(updates=0)))
    assert model.predict(IMAGES).tolist() == LABELS.tolist()
    assert not model.pipeline.charts.centres.allclose(clusters.pipeline.charts.centres, atol=0.01)
    with pytest.raises(AnasynError, match="same classes and image size"):
        anasyn.fit(*shapes(classes=3), config)


def test_certify_takes_any_batch_and_names_what_it_cannot_do():
    assert trained("atlas").certify(IMAGES[:0]).shape == (0,)
    with pytest.raises(AnasynError, match="not 'l0'"):
        trained("atlas").certify(IMAGES, "l0")
    with pytest.raises(AnasynError, match="--method atlas --start MODEL"):
        trained("abs").certify(IMAGES)


def test_the_default_method_is_the_atlas_and_predict_shows_its_radius(run, shapes_file, tmp_path):
    path, picture = tmp_path / "model", tmp_path / "bar.png"
    assert (
        "atlas (the default method)" in run("train", shapes_file, "--updates", 2, "--out", path)[2]
    )
    Image.fromarray((IMAGES[0, 0] * 255).astype(np.uint8)).save(picture)
    (record,) = json.loads(run("predict", path, picture, "--json")[1])
    assert 0 <= anasyn.load(path).certify(picture)[0] - record["radius"] < 0.001
    assert record["radius"] > 1
    assert "proved accuracy: 100.00%" in run("evaluate", path, shapes_file, "--attack", "l2:0.1")[1]
