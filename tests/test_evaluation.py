import numpy as np
import pytest
import torch
from conftest import shapes, trained
from test_attacks import linear_problem

import anasyn
from anasyn import AnasynError, Preset, Threat
from anasyn.data.images import Shape
from anasyn.robustness import campaign
from anasyn.robustness.adapter import Adapter
from anasyn.robustness.results import wilson_interval
from anasyn.robustness.verifier import Verifier
from anasyn.robustness.victim import Victim

MODULE, IMAGES, LABELS = linear_problem(count=20)


@pytest.mark.parametrize(
    ("text", "norm", "epsilon"), [("l2:1.5", "l2", 1.5), ("Linf: 8/255", "linf", 8 / 255)]
)
def test_threats_are_parsed(text, norm, epsilon):
    assert Threat.parse(text) == Threat(norm, epsilon)


@pytest.mark.parametrize(
    "text", ["l3:1", "l2", "l2:-1", "l2:nan", "l2:1/0", "linf:8", "linf:1", "l2:128", "l0:1.5"]
)
def test_a_bad_threat_is_shown_the_right_form(text):
    with pytest.raises(AnasynError, match=r"l2:1\.5, linf:0\.3, linf:8/255"):
        anasyn.evaluate(MODULE, IMAGES, LABELS, [text])


def test_the_interval_is_wilsons():
    """Newcombe (1998) gives this example."""
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_the_verifier_believes_no_false_claim():
    module = torch.nn.Flatten()
    victim = Victim(module, Adapter(module, torch.ones(1, 1, 1, 2)), 2, Shape(1, 1, 2), 9)
    images = torch.tensor([[0.6, 0.4]]).repeat(6, 1)
    verifier = Verifier(victim, Threat("linf", 0.2), images, torch.zeros(6).long(), [0] * 6)
    claims = {
        "true": [0.4, 0.6],
        "not wrong": [0.55, 0.45],
        "outside the ball": [0.3, 0.4],
        "outside [0, 1]": [0.6, 1.1],
        "NaN": [torch.nan, 0.6],
        "the clean image": [0.6, 0.4],
    }
    verifier.submit("own", torch.arange(6), torch.tensor(list(claims.values())))
    verifier.submit("own", torch.arange(1), torch.tensor([[0.0, 1.0]]))  # a worse one, later
    assert verifier.standing().tolist() == [1, 2, 3, 4, 5]
    expected = [0.2, np.inf, 0.3, np.inf, np.inf, np.inf]
    np.testing.assert_allclose(verifier.findings.distances, expected, atol=1e-6)


def test_your_own_attack_joins_the_worst_case():
    class Backdoor(torch.nn.Module):
        def forward(self, images):
            open_door = (images[:, 0, 0, 0] == 0.625).float()
            return torch.stack([1 - open_door, open_door], dim=1)

    def knock(model, images, targets, radius):
        images[:, 0, 0, 0] = 0.625
        return images

    images = torch.tensor([0.6, 0.1]).view(2, 1, 1, 1).repeat(1, 1, 4, 4)
    threats = ["l2:0.1", Threat("l2", 0.1, knock)]
    without, with_it = anasyn.evaluate(Backdoor(), images, [0, 0], threats).attacks
    assert (without.robust_accuracy, with_it.robust_accuracy) == (1, 0.5)
    assert sorted(with_it.broken_by) == ["none", "own"]


@pytest.mark.parametrize("attack", ["l2:0.4", "l0:2"])
def test_results_do_not_depend_on_batching(attack, monkeypatch):
    # With no gradient, only the random numbers decide what is found.
    module = torch.nn.Sequential(MODULE)
    module.register_forward_hook(lambda _, __, logits: logits.detach())
    (whole,) = anasyn.evaluate(module, IMAGES, LABELS, [attack]).attacks
    (reseeded,) = anasyn.evaluate(module, IMAGES, LABELS, [attack], seed=1).attacks
    monkeypatch.setattr(campaign, "BLOCK", 7)
    (parts,) = anasyn.evaluate(module, IMAGES, LABELS, [attack], batch_size=3).attacks
    assert "random search" in whole.broken_by
    np.testing.assert_allclose(parts.examples, whole.examples, atol=1e-6)
    assert not np.array_equal(reseeded.examples, whole.examples)


def test_a_stopped_evaluation_resumes_and_can_be_audited(tmp_path, monkeypatch):
    def evaluate(module=MODULE, **options):
        return anasyn.evaluate(module, IMAGES, LABELS, ["l2:0.4"], limit=15, **options)

    def stop_at_third_block(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        attack(*arguments)

    monkeypatch.setattr(campaign, "BLOCK", 5)
    unbroken, attack, calls = evaluate().attacks[0], campaign.attack, []
    monkeypatch.setattr(campaign, "attack", stop_at_third_block)
    with pytest.raises(KeyboardInterrupt):
        evaluate(out=tmp_path)
    evaluate(linear_problem(classes=5)[0], out=tmp_path)
    assert len(calls) == 6, "another model must not take over these blocks"
    evaluate(out=tmp_path)
    assert len(calls) == 7
    assert not list(tmp_path.glob("*.checkpoint"))

    audit = np.load(tmp_path / "l2-0.4.npz")
    np.testing.assert_array_equal(audit["examples"], unbroken.examples)
    examples, clean = torch.from_numpy(audit["examples"]), IMAGES[audit["indices"]]
    fooled = MODULE(examples).argmax(1) != LABELS[audit["indices"]]
    inside = (examples - clean).flatten(1).norm(dim=1) <= 0.4 + 1e-6
    assert (~(fooled & inside)).tolist() == audit["robust"].tolist()
    assert 0 < audit["robust"].mean() < 1


def test_a_misclassified_image_is_not_robust_at_any_radius():
    labels = torch.cat([(LABELS[:15] + 1) % 4, LABELS[15:]])
    evaluation = anasyn.evaluate(MODULE, IMAGES, labels, ["l2:0"])
    summary = evaluation.summary()["attacks"][0]
    assert evaluation.accuracy == summary["robust_accuracy"] == 0.25
    assert (summary["median_distance"], summary["broken_by"]) == (0, {"misclassified": 15})


def test_limit_takes_a_seeded_random_sample():
    first, again, other = (
        anasyn.evaluate(MODULE, IMAGES, LABELS, limit=5, seed=seed).indices for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert first.max() > 5


def test_classes_are_matched_by_name():
    images, labels = shapes(2, seed=1)
    assert anasyn.evaluate(trained("abs"), images[3::4], labels[3::4]).accuracy == 1
    with pytest.raises(AnasynError, match="'ring' is not one of the model's classes"):
        anasyn.evaluate(trained("abs"), images[:1], ["ring"])


def test_a_module_is_evaluated_in_eval_mode_and_left_as_it_was():
    module = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.Flatten(), torch.nn.Linear(36, 4))
    module[2].load_state_dict(MODULE[1].state_dict())
    brief = Preset(steps=2, rivals=1, restarts=0, queries=1, checked=1, exhaustive=False)
    assert anasyn.evaluate(module, IMAGES, LABELS, ["l2:1"], preset=brief).accuracy == 1
    assert module[0].training
    assert module[2].weight.grad is None
