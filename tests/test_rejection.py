""" "None of these": the score, its thresholds, `calibrate`, and classes that a model lacks."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import METHODS, NAMES, OLD, shapes, trained, write_pictures
from sklearn.metrics import roc_auc_score

import anasyn
from anasyn import AnasynError, Atlas, Preset
from anasyn.classifiers.calibration import Judged, auroc, fit_rejector
from anasyn.classifiers.novelty import Novelty
from anasyn.data.images import Shape
from anasyn.data.labels import known_labels
from anasyn.data.splits import Split
from anasyn.files import read_tensors, write_tensors
from anasyn.training import calibration

IMAGES, LABELS = shapes(50, seed=1)
ATLASES = [name for name in METHODS if name.startswith("atlas")]
BRIEF = Preset(steps=15, rivals=2, restarts=0, queries=1, checked=1, exhaustive=False)


@pytest.fixture(scope="module")
def lacking():
    """A model that has never seen a post."""
    return anasyn.fit(*shapes(40, classes=3), Atlas(lens="subspace", updates=20), progress=False)


def test_blank_images_and_noise_are_rejected(model):
    noise = np.random.default_rng(0).random((30, 8, 10))
    blank = np.linspace(0, 1, 11)[:, None, None] + np.zeros((8, 10))
    assert model.classify(blank).rejected.all()
    assert model.calibrate(IMAGES, LABELS, keep=0.99).classify(noise).rejected.all()


def test_rejection_and_confidence_follow_from_the_novelty(model):
    strange = IMAGES[:40] ** np.linspace(1, 0.1, 40, dtype=np.float32)[:, None, None, None]
    result = model.classify(np.concatenate([IMAGES[:40], strange[..., ::-1, :]]))
    assert 0 < result.rejected.mean() < 1
    assert (result.rejected == (result.novelty > 0)).all()
    assert result.confidence[result.rejected].max() < 2 / (len(NAMES) + 1)


@pytest.mark.parametrize("name", ["abs", "eabs-photo", "tree", "atlas", "atlas-shapes"])
def test_with_two_classes_a_third_is_stranger(name):
    model = anasyn.fit(*shapes(20, classes=2), METHODS[name], progress=False)
    assert anasyn.evaluate(model, IMAGES, LABELS).unknown.auroc > 0.95


def test_a_dimmer_image_is_no_stranger_behind_a_lens():
    model = trained("atlas-shapes")
    bright, dim = (model.classify(some).novelty for some in (IMAGES, 0.6 * IMAGES))
    np.testing.assert_allclose(dim, bright, atol=0.1)


def judged(sizes, rng):
    """Energies whose typical size differs from class to class. The last class's are the largest."""
    class_ids = np.repeat(np.arange(len(sizes)), sizes)
    energies = np.full((len(class_ids), len(sizes)), 500.0)
    own = np.linspace(10, 25, len(sizes))[class_ids] * rng.lognormal(0, 0.3, len(class_ids))
    energies[np.arange(len(class_ids)), class_ids] = own
    oddness = torch.tensor(rng.normal(4, 0.3, len(class_ids))).float()
    return Judged(torch.tensor(energies).float(), oddness, torch.tensor(class_ids))


@pytest.mark.parametrize("sizes", [(1000, 30), (100, 100, 100), (8,) * 30, (10, 10)])
@pytest.mark.parametrize("keep", [0.95, 0.99])
def test_thresholds_hold_their_rate_in_each_class(sizes, keep):
    rng, rates = np.random.default_rng(0), []
    for _ in range(12):
        score = Novelty(len(sizes), Shape(1, 3, 3))
        fit_rejector(score, judged(sizes, rng), keep=keep)
        new = judged([500] * len(sizes), rng)
        rates.append((score.of(*new) > 0).view(len(sizes), -1).float().mean(1))
    rates = torch.stack(rates).mean(0).numpy()
    assert (1 - keep) / 10 < np.average(rates, weights=sizes) < 2 * (1 - keep)
    assert rates.max() < 5 * (1 - keep)


def test_folds_that_vary_less_than_the_model_do_not_lower_its_threshold():
    def narrow(some):
        return some._replace(energies=some.energies.where(some.energies == 500, some.energies**0.4))

    rng, rates = np.random.default_rng(0), []
    for _ in range(12):
        folds = [narrow(judged((100, 100), rng)) for _ in range(3)]
        fit_rejector(score := Novelty(2, Shape(1, 3, 3)), judged((30, 30), rng), folds=folds)
        rates.append((score.of(*judged((500, 500), rng)) > 0).float().mean())
    assert 0.001 < np.mean(rates) < 0.02


def test_a_rare_class_is_seldom_rejected():
    (images, labels), (new, names) = shapes(300, classes=2), shapes(200, classes=2, seed=1)
    rows = np.flatnonzero((labels == "bar") | (np.arange(600) < 24))
    model = anasyn.fit(images[rows], labels[rows], Atlas(updates=0, rank=8), progress=False)
    assert model.classify(new[names == "dot"]).rejected.mean() <= 0.08


def test_cross_validation_holds_the_rate_that_three_held_out_images_cannot(monkeypatch):
    def rejected():
        models = (anasyn.fit(*shapes(10, 3, seed=seed), Atlas(updates=0)) for seed in range(5, 9))
        return np.mean([model.classify(IMAGES[LABELS != "post"]).rejected for model in models])

    with_folds = rejected()
    monkeypatch.setattr(calibration, "ENOUGH_HELD_OUT", 0)
    assert with_folds <= 0.02 < rejected()


@pytest.mark.parametrize("name", ["abs-binary", "tree", "code", "latent", "atlas-shapes"])
def test_any_method_is_cross_validated_on_every_image(name, monkeypatch):
    monkeypatch.setattr(calibration, "MIN_FOLD_UPDATES", 1)
    monkeypatch.setattr(calibration, "fit_rejector", spy := Mock(wraps=fit_rejector))
    anasyn.fit(*shapes(3), replace(METHODS[name], updates=2), progress=False)
    assert [len(fold.energies) for fold in spy.call_args.kwargs["folds"]] == [4, 4, 4]


def test_folds_share_no_image_and_split_no_group():
    images, labels = shapes(15)
    groups = np.arange(60) % 4 + 4 * (np.arange(60) // 12)
    folds = Split.of(images, labels, groups=groups).folds(3, seed=0)
    assert sorted(torch.cat([held for _, held in folds]).tolist()) == list(range(60))
    assert not any(set(groups[kept]) & set(groups[held]) for kept, held in folds)


def other_camera(count, seed):
    images, labels = shapes(count, seed=seed)
    return 0.3 + 0.7 * images**2, labels


@pytest.mark.parametrize("name", ["atlas", "eabs", "abs-binary"])
@pytest.mark.parametrize("keep", [0.8, 0.95])
def test_calibrate_sets_the_share_kept_on_another_camera(name, keep):
    model, images = trained(name), other_camera(100, 3)[0]
    before = model.classify(images)
    after = model.calibrate(*other_camera(100, 2), keep=keep).classify(images)
    assert after.rejected.mean() == pytest.approx(1 - keep, rel=0.6)
    np.testing.assert_array_equal(after.energies, before.energies)
    np.testing.assert_array_equal(model.classify(images).novelty, before.novelty)


def test_examples_of_unknowns_choose_a_score_that_catches_more():
    model, examples, strangers = trained("atlas"), *(0.7 * shapes(50, seed=n)[0] for n in (2, 3))
    plain, told = (model.calibrate(IMAGES, LABELS, unknown=some) for some in (None, examples))
    ordinary = shapes(100, seed=4)[0]
    scores = [
        auroc(*(torch.tensor(some.classify(x).novelty) for x in (ordinary, strangers)))
        for some in (plain, told)
    ]
    assert scores[1] > scores[0] + 0.2
    assert told.classify(ordinary).rejected.mean() < 0.1


@pytest.mark.parametrize(
    ("data", "keep", "message"),
    [
        (shapes(), 0.95, "has 0. It was trained on 48 more"),
        (shapes(2, seed=1), 0.95, "at least 20 new images"),
        ((IMAGES, LABELS), 95, "such as 0.95"),
        ((IMAGES, LABELS), float("nan"), "such as 0.95"),
        ((IMAGES, np.char.capitalize(LABELS)), 0.95, "'Bar' is not one"),
    ],
)
def test_what_calibrate_refuses(data, keep, message):
    with pytest.raises(AnasynError, match=message):
        trained("atlas").calibrate(*data, keep=keep)


def test_the_command_brings_an_older_model_up_to_the_score(run, tmp_path):
    old = OLD / "format-2" / "atlas.safetensors"
    write_pictures(tmp_path / "new", IMAGES, LABELS)
    write_pictures(tmp_path / "odd", 1 - IMAGES[:8], LABELS[:8])
    out = tmp_path / "model.safetensors"
    code, _, said = run(
        "calibrate", old, tmp_path / "new", "--unknown", tmp_path / "odd", "--out", out
    )
    assert code == 0
    assert "Of 8 unknown images" in said
    before, after = anasyn.load(old), anasyn.load(out)
    assert before.rejector.score is None
    assert after.classify(np.full((1, 8, 10), 0.1)).rejected.all()
    np.testing.assert_array_equal(after.certify(IMAGES), before.certify(IMAGES))
    assert "overwrite an input" in run("calibrate", out, tmp_path / "new", "--out", out)[2]


@pytest.mark.parametrize(
    ("name", "value"), [("weights", -torch.ones(7)), ("offsets", torch.ones(9))]
)
def test_a_damaged_score_is_refused(name, value, tmp_path):
    trained("atlas").save(path := tmp_path / "model")
    header, tensors = read_tensors(path, "model")
    write_tensors(path, "model", header, tensors | {f"novelty.{name}": value})
    with pytest.raises(AnasynError, match="novelty score has the wrong form"):
        anasyn.load(path)


def test_evaluate_scores_the_classes_that_the_model_lacks_apart(lacking, run, tmp_path):
    lacking.save(tmp_path / "model")
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=LABELS)
    command = "evaluate", tmp_path / "model", tmp_path / "data.npz"
    summary = json.loads(run(*command, "--json", "--out", tmp_path / "out")[1])
    result, posts = lacking.classify(IMAGES), LABELS == "post"
    assert (summary["images"], summary["unknown"]["classes"]) == (150, ["post"])
    assert summary["accuracy"] == (result.labels == LABELS)[~posts].mean()
    assert summary["unknown"]["caught"] == result.rejected[posts].mean() > 0.9
    assert summary["unknown"]["auroc"] == pytest.approx(roc_auc_score(posts, result.novelty))
    assert (tmp_path / "out" / "novelty.png").exists()
    assert "\nclasses that the model lacks, left out of the accuracy: post" in run(*command)[1]


@pytest.mark.parametrize(
    ("classes", "label", "meant"),
    [
        (["cat", "dog"], "Cat", "cat"),
        (["cat", "dog"], "cats", "cat"),
        (["patches", "scratches"], "scratch", "scratches"),
        (["inclusion", "pitted"], "inclusoin", "inclusion"),
        (["7", "8"], "07", "7"),
        (["cat", "dog"], "car", None),
        (["horse", "dog"], "house", None),
        (["a", "b"], "A", None),
        (["speed_limit_30", "stop"], "speed_limit_50", None),
        (["gesture_a", "gesture_b"], "gesture_c", None),
    ],
)
def test_a_label_that_nearly_matches_is_an_error(classes, label, meant):
    labels = np.array([classes[0], label])
    if meant:
        with pytest.raises(AnasynError, match=f"{label!r}.* is nearly {meant!r}"):
            known_labels(np.array(classes), labels)
    else:
        assert known_labels(np.array(classes), labels).tolist() == [True, False]


def test_an_attack_gets_strangers_accepted_but_never_inside_a_proof(lacking):
    threats = ["l2:0.2", "l2:3", "linf:0.01", "l0:3"]
    evaluation = anasyn.evaluate(lacking, IMAGES, LABELS, threats, preset=BRIEF, limit=12)
    small, large, linf, sparse = attacks = evaluation.unknown.attacks
    assert small.summary()["proved_rejected"] == 1 == linf.summary()["proved_rejected"]
    assert (small.accepted.mean(), sparse.certificates) == (0, None)
    assert large.accepted.mean() > 0.8
    for attack in attacks:
        assert (lacking.classify(attack.examples).rejected == ~attack.accepted).all()
    sizes = np.linalg.norm(
        (large.examples - IMAGES[evaluation.unknown.indices]).reshape(12, -1), axis=1
    )
    assert ((large.certificates < sizes) & (sizes < 3.001))[large.accepted].all()


@pytest.mark.parametrize("name", ATLASES)
def test_no_proved_rejection_is_undone(name):
    model = trained(name).calibrate(IMAGES, LABELS)
    model.rejector.score.odd_from.fill_(1e3)  # so that the attack has only the energies to lower
    images = torch.rand(40, 80, generator=torch.Generator().manual_seed(0))
    images[20:] = images[20:].lerp(torch.from_numpy(IMAGES[:20]).flatten(1), 0.4)
    radii = torch.from_numpy(model.certify_rejection(images.view(-1, 8, 10))).float()
    assert (radii > 0).float().mean() > 0.3
    assert not model.certify_rejection(IMAGES)[~model.classify(IMAGES).rejected].any()

    def accepted_within(radii):
        changes, found = torch.zeros_like(images), torch.zeros(40, dtype=torch.bool)
        for step in range(25):
            points = (images + changes).clamp(0, 1).requires_grad_()
            novelty = model.rejector(model.pipeline(points).values, points).novelty
            found |= novelty <= 0
            (slopes,) = torch.autograd.grad(novelty.sum(), points)
            changes -= radii[:, None] * 0.9**step * torch.nn.functional.normalize(slopes)
            changes *= (radii / (changes.norm(dim=1) + 1e-12)).clamp(max=1)[:, None]
        return found[radii > 0]

    assert not accepted_within(radii).any()
    assert accepted_within(radii * (20 if model.pipeline.lens.matrix is None else 2)).any()
