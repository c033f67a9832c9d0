"""The attacks against known answers, and against models that hide their gradients."""

import warnings

import numpy as np
import pytest
import scipy.optimize
import torch
from conftest import shapes, trained
from torch import nn

import anasyn
from anasyn import Preset, Threat
from anasyn.data.images import Shape
from anasyn.robustness.gradient_attacks import fixed_radius
from anasyn.robustness.norms import NORMS
from anasyn.robustness.verifier import ATTACKS, Verifier
from anasyn.robustness.victim import ClassifierVictim

BRIEF = Preset(steps=5, rivals=2, restarts=1, queries=20, checked=9, exhaustive=True)
IMAGES, LABELS = shapes(2, seed=1)


def linear_problem(classes=4, channels=1, count=12):
    rng = torch.Generator().manual_seed(0)
    images = 0.1 + 0.8 * torch.rand(count, channels, 6, 6, generator=rng)
    layer = nn.Linear(36 * channels, classes).requires_grad_(False)
    layer.weight[:] = torch.randn(layer.weight.shape, generator=rng)
    layer.bias[:] = -layer.weight.sum(1) / 2
    module = nn.Sequential(nn.Flatten(), layer)
    return module, images, module(images).argmax(1)


def exact_distance(norm, slope, margin, image, channels):
    """The smallest change within [0, 1] that lowers `slope . x` by `margin`."""
    room, slope = np.where(slope > 0, image, 1 - image), np.abs(slope)
    if slope @ room < margin:
        return np.inf
    if norm == "l0":
        gains = np.sort((slope * room).reshape(channels, -1).sum(0))[::-1]
        return 1 + np.searchsorted(gains.cumsum(), margin)
    if norm == "l1":
        return scipy.optimize.linprog(
            np.ones_like(room), [-slope], [-margin], bounds=np.c_[0 * room, room]
        ).fun
    direction = slope if norm == "l2" else 1
    scale = scipy.optimize.brentq(
        lambda t: slope @ np.minimum(t * direction, room) - margin, 0, 1e6
    )
    return np.linalg.norm(np.minimum(scale * direction, room), 2 if norm == "l2" else np.inf)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("norm", NORMS)
def test_attacks_find_a_linear_classifiers_closest_example(norm, channels):
    module, images, labels = linear_problem(channels=channels)
    weight, logits = module[1].weight.double().numpy(), module(images).double().numpy()
    exact = np.array(
        [
            min(
                exact_distance(norm, weight[y] - weight[c], row[y] - row[c], x, channels)
                for c in range(4)
                if c != y
            )
            for x, y, row in zip(images.flatten(1).double().numpy(), labels, logits, strict=True)
        ]
    )
    radius = np.ceil(np.median(exact)) if norm == "l0" else np.median(exact)
    (result,) = anasyn.evaluate(module, images, labels, [f"{norm}:{radius}"]).attacks
    assert (result.distances >= exact - 1e-5).all()
    np.testing.assert_allclose(result.distances, exact, rtol=0.02, atol=1e-3)
    assert result.robust.tolist() == (exact > radius).tolist()
    assert not result.flagged


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", range(3))
def test_projections_land_in_ball_and_box_and_use_the_radius(norm, seed):
    rng, norm = torch.Generator().manual_seed(seed), NORMS[norm](Shape(3, 4, 5))
    images = torch.rand(30, 60, generator=rng).round(decimals=1)
    points = images + torch.randn(30, 60, generator=rng)
    radii = torch.rand(30, generator=rng) * norm.diameter
    projected = norm.project(points, images, radii)
    assert ((projected >= 0) & (projected <= 1)).all()
    reachable = norm.size(points.clamp(0, 1) - images).minimum(radii)
    slack = 1 if isinstance(norm, NORMS["l0"]) else 0.01
    assert (norm.size(projected - images) <= radii + 1e-5).all()
    assert (norm.size(projected - images) >= reachable - slack).all()


class Masked(nn.Module):
    def __init__(self, inner, mask):
        super().__init__()
        self.inner, self.mask = inner, mask

    def forward(self, images):
        return self.inner(self.mask(images))


@pytest.mark.parametrize(
    "mask",
    [lambda x: (x * 255).round() / 255, torch.Tensor.detach, lambda x: 2 * x.detach() - x],
    ids=["rounded", "detached", "reversed"],
)
@pytest.mark.parametrize("attack", ["l2:0.8", "linf:0.15", "l1:4", "l0:5"])
def test_masked_gradients_are_flagged_and_partly_defeated(mask, attack):
    module, images, labels = linear_problem(count=30)
    (result,) = anasyn.evaluate(Masked(module, mask), images, labels, [attack]).attacks
    flagged = {check.name for check in result.checks if check.flagged}
    assert "huge_radius" in flagged
    assert "gradient_free" in flagged
    assert result.robust_accuracy < 0.5


def test_a_search_that_is_too_small_is_flagged(brief_attacks):
    model = trained("eabs").with_search(bank=1, steps=0, encoder=False)
    images, _ = shapes(50, seed=2)
    blends = (images + np.roll(images, 1, axis=0)) / 2
    (result,) = anasyn.evaluate(model, blends, model.predict(blends), ["l2:0.1"]).attacks
    assert next(check for check in result.checks if check.name == "larger_search").flagged


def test_the_unrolled_gradient_is_the_true_derivative_of_a_short_search():
    model = trained("abs").with_search(steps=1, bank=2)
    victim, x = ClassifierVictim(model, 9), torch.from_numpy(IMAGES).flatten(1)
    class_ids, rivals = torch.arange(8) % 4, (torch.arange(8) + 1) % 4
    plain, unrolled = (victim.margin(class_ids, rivals, unrolled=u)(x)[1] for u in (False, True))
    direction = nn.functional.normalize(unrolled - plain)
    up, down = (victim.margin(class_ids, rivals)(x + h * direction)[0] for h in (0.01, -0.01))
    errors = [
        ((up - down) / 0.02 - (g * direction).sum(1)).abs().median() for g in (plain, unrolled)
    ]
    assert errors[1] < errors[0] / 10


def test_a_binary_model_falls_to_changes_that_barely_cross_the_threshold():
    (result,) = anasyn.evaluate(trained("abs-binary"), IMAGES, LABELS, ["l2:2"]).attacks
    moved = result.examples[result.examples != IMAGES]
    assert result.robust_accuracy == 0
    assert np.mean(np.abs(moved - 0.5) < 0.01) > 0.9
    assert result.estimates is None


def test_radius_estimate_is_the_published_formula_and_attacks_stay_outside_it():
    model = trained("abs").with_search(steps=8)
    own, *others = model.explain(IMAGES[:1], leading=4)[0].reconstructions
    distance = np.linalg.norm(IMAGES[0] - own.picture)
    expected = min((e.energy - own.energy) / (2 * (e.energy**0.5 + distance)) for e in others)
    (result,) = anasyn.evaluate(model, IMAGES, LABELS, ["l2:1"]).attacks
    assert model.with_search(shortlist=1).estimate_radius(IMAGES)[0] == pytest.approx(
        float(expected), 1e-4
    )
    assert (result.distances > result.estimates).all()
    assert (result.distances < 3 * result.estimates).all()


@pytest.mark.parametrize(
    ("classes", "attack"), [(2, "l2:0.3"), (3, "linf:0.05"), (3, "l1:0.5"), (2, "l0:1")]
)
def test_the_thorough_preset_with_few_classes_keeps_global_state(classes, attack):
    module, images, labels = linear_problem(classes, count=6)
    state = torch.get_rng_state()
    quick, thorough = (
        anasyn.evaluate(module, images, labels, [attack], preset=preset).attacks[0]
        for preset in ("quick", BRIEF)
    )
    assert 0 < thorough.robust_accuracy == quick.robust_accuracy
    assert torch.get_rng_state().equal(state)


def test_foolbox_and_autoattack_run_on_each_model_unwrapped(model):
    from pyautoattack import AutoAttack

    with warnings.catch_warnings(action="ignore"):
        import foolbox

    x, y = torch.from_numpy(IMAGES[:4]), torch.arange(4)
    attack = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.2)
    _, examples, fooled = attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=0.6)
    assert fooled.any()
    assert (model(examples).argmax(1) != y).equal(fooled)

    suite = AutoAttack(model, eps=0.6, seed=0, version="custom", attacks=["apgd-t", "square"])
    suite.apgd_targeted.n_target_classes, suite.apgd_targeted.n_iter = 3, 10
    suite.square.n_queries = 10
    examples, _ = suite.run_standard_evaluation(x, y)
    assert (model(examples).argmax(1) != y).all()


@pytest.mark.parametrize("name", ["tree", "code"])
def test_trees_and_codes_fall_to_pgd_and_not_inside_their_estimates(name):
    (result,) = anasyn.evaluate(trained(name), IMAGES, LABELS, ["l2:3"]).attacks
    assert set(result.broken_by) == {"pgd"}
    assert (result.estimates > 0).all()
    assert (result.distances > result.estimates).all()


@pytest.mark.parametrize(("name", "attack"), [("eabs", "shortlist pgd"), ("latent", "encoder pgd")])
def test_an_attack_on_the_search_misleads_it(name, attack):
    """With no descent and no bank to speak of, the start alone decides."""
    changes = {"bank": 1, "starts": 1} if name == "latent" else {"shortlist": 1}
    victim = ClassifierVictim(trained(name).with_search(steps=0, **changes), 8)
    x, class_ids = torch.from_numpy(IMAGES).flatten(1), torch.arange(8) % 4
    verifier = Verifier(victim, Threat("l2", 3), x, class_ids, list(range(8)))
    margin = victim.batched(
        victim.pipeline.search_attack_losses()[attack], class_ids, (class_ids + 1) % 4
    )
    _, points = fixed_radius(verifier, attack, torch.arange(8), margin, x, 20)
    fixed_radius(verifier, attack, torch.arange(8), victim.margin(class_ids, None), points, 20)
    assert (margin(x)[0] > 0).all()
    assert {ATTACKS[number] for number in verifier.findings.broken_by} == {attack}


def test_an_attack_on_the_starts_pushes_the_true_class_off_the_list():
    model = trained("eabs")
    pipeline, decision = model.pipeline, model.pipeline.decision
    victim, x = ClassifierVictim(model, 8), torch.from_numpy(IMAGES).flatten(1)
    class_ids = torch.arange(8) % 4
    verifier = Verifier(victim, Threat("l2", 6), x, class_ids, list(range(8)))
    room = pipeline.search_attack_losses()["start pgd"]
    margin = victim.batched(room, class_ids, (class_ids + 1) % 4)
    _, points = fixed_radius(verifier, "start pgd", torch.arange(8), margin, x, 20)
    for images, is_listed in ((x, True), (points, False)):
        searched = decision.search(pipeline.searcher, images).searched[range(8), class_ids]
        assert ((margin(images)[0] > 0) == is_listed).all()
        assert (searched == is_listed).all()


def test_a_margin_is_won_only_by_a_rival_that_is_on_the_shortlist():
    model = trained("eabs").with_search(shortlist=1, bank=2)
    images, _ = shapes(25, seed=2)
    x = torch.from_numpy((images + np.roll(images, 1, axis=0)) / 2).flatten(1)
    answers = model.pipeline(x).values.argmin(1)
    rivals = model.with_search(shortlist="all").pipeline(x).values.argmin(1)
    x, answers, rivals = (part[answers != rivals] for part in (x, answers, rivals))
    assert len(x)
    assert (model.pipeline.margin(x, answers, rivals) > 0).all()


def test_a_targeted_attack_reaches_a_class_that_a_tree_did_not_search():
    model = trained("tree")
    x = torch.from_numpy(IMAGES)
    goals = model(x).argmin(1, keepdim=True)
    for _ in range(40):
        logits = model(x := x.detach().requires_grad_())
        (gradient,) = torch.autograd.grad((logits.gather(1, goals)[:, 0] - logits.amax(1)).sum(), x)
        x = (x + 0.05 * gradient.sign()).clamp(0, 1)
    assert model(x).argmax(1).equal(goals[:, 0])


def test_the_unrolled_gradient_runs_through_a_warp():
    model = trained("eabs-photo")
    x, class_ids = torch.from_numpy(IMAGES).flatten(1), torch.arange(8) % 4
    victim = ClassifierVictim(model, 8)
    plain, unrolled = (
        victim.margin(class_ids, 3 - class_ids, unrolled=u)(x)[1] for u in (False, True)
    )
    assert nn.functional.cosine_similarity(plain, unrolled).median() > 0.8
