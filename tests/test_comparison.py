"""`compare`: the rivals, a user's own modules, and the advice."""

import csv

import numpy as np
import pytest
import torch
from conftest import METHODS, shapes, trained

import anasyn
from anasyn import AnasynError
from anasyn.api import contenders
from anasyn.data.splits import Split
from anasyn.report.advice import advise
from anasyn.rivals.cnn import train_cnn
from anasyn.rivals.neighbours import NearestNeighbour
from anasyn.robustness.accuracy import wilson_interval
from anasyn.robustness.presets import PRESETS

BRIEF = anasyn.Preset(steps=5, rivals=1, restarts=0, queries=1, checked=1, exhaustive=False)


def for_updates(count):
    return (update / count for update in range(count))


@pytest.fixture
def budgets(monkeypatch):
    """The seconds that each CNN was given. It takes 60 updates, so that no test is timed."""
    given = []
    monkeypatch.setattr(contenders, "for_seconds", lambda s: given.append(s) or for_updates(60))
    for name, value in vars(BRIEF).items():
        monkeypatch.setitem(vars(PRESETS["quick"]), name, value)
    return given


def test_rivals_and_modules_join_the_table(budgets, shapes_file, tmp_path):
    modules = {
        "=always bar": lambda x: x.flatten(1)[:, :1] * 0 + torch.eye(4)[0],
        "_$old$": trained("abs"),
    }
    result = anasyn.compare(shapes_file, [METHODS["atlas"]], modules, limit=4, out=tmp_path / "out")
    rows = {row["method"]: row for row in result.summaries}
    assert list(rows) == ["atlas", "cnn", "adversarial-cnn", "nearest-neighbour", *modules]
    assert [row["accuracy"] for row in rows.values()] == [1, 1, 1, 1, 0.25, 1]
    assert budgets == [rows["atlas"]["training_seconds"]] * 2
    assert [name for name, row in rows.items() if row["generative"]] == ["atlas", "_$old$"]
    assert len({tuple(trials[0].attacked.indices) for trials in result.trials.values()}) == 1
    assert "Pick atlas" in str(result)
    with (tmp_path / "out/comparison.csv").open() as file:
        table = list(csv.DictReader(file))
    assert (table[4]["method"], table[4]["accuracy"], table[4]["training_seconds"]) == (
        "'=always bar",
        "0.25",
        "",
    )
    assert not list(tmp_path.glob("out/*.checkpoint"))


def test_a_stopped_comparison_keeps_its_cnns(budgets, shapes_file, tmp_path, monkeypatch):
    def compare():
        return anasyn.compare(shapes_file, [METHODS["atlas"]], limit=2, out=tmp_path / "out")

    with monkeypatch.context() as patch, pytest.raises(TypeError):  # noqa: PT012
        patch.setattr(contenders, "NearestNeighbour", None)
        compare()
    assert [row["accuracy"] for row in compare().summaries] == [1] * 4
    assert len(budgets) == 2


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"cnn": torch.nn.Flatten()}, "Two rows would be called cnn"),
        ({"mine": torch.nn.Flatten()}, "mine: it has 80 logits, and the data 4 classes"),
        ({"mine": torch.nn.Linear(3, 4)}, "mine: The module failed"),
        ({"mine": "model.pt"}, "A str cannot be evaluated"),
    ],
)
def test_a_module_is_refused_before_any_training(modules, message, shapes_file, monkeypatch):
    monkeypatch.setattr(contenders, "Fitting", None)
    with pytest.raises(AnasynError, match=message):
        anasyn.compare(shapes_file, ["atlas"], modules)


def test_nearest_neighbours_logits_and_gradient():
    members, images = torch.tensor(shapes()[0]), torch.tensor(shapes(1, seed=1)[0]).requires_grad_()
    logits = NearestNeighbour(members, torch.arange(48) % 4)(images)
    squares = (images[:, None] - members).square().sum((2, 3, 4))
    expected = -squares.view(4, 12, 4).amin(1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    slopes = (torch.autograd.grad(some[:, 1].sum(), images)[0] for some in (logits, expected))
    torch.testing.assert_close(*slopes)


def test_adversarial_training_makes_the_cnn_sturdier_and_leaves_the_global_stream_alone():
    data, (images, _) = Split.of(*shapes(30)), shapes(10, seed=1)
    threat, state = anasyn.Threat.parse("l2:1"), torch.get_rng_state()
    networks = [train_cnn(data, for_updates(80), some) for some in (None, threat)]
    assert torch.get_rng_state().equal(state)
    plain, sturdy = (
        anasyn.evaluate(network, images, np.arange(40) % 4, [threat], preset=BRIEF).attacks[0]
        for network in networks
    )
    assert sturdy.robust_accuracy > plain.robust_accuracy + 0.15


def row(method, accuracy, robust=0.5, speed=1.0, flagged=False):
    attack = {"robust_accuracy": robust, "images": 100, "flagged": flagged}
    return {
        "method": method,
        "generative": "cnn" not in method,
        "proves": method == "atlas",
        "images": 1000,
        "accuracy": accuracy,
        "interval": wilson_interval(accuracy, 1000),
        "images_per_second": speed,
        "attacks": [attack | {"interval": wilson_interval(robust, 100)}],
    }


@pytest.mark.parametrize(
    ("rows", "said", "unsaid"),
    [
        (
            [row("eabs", 0.95), row("atlas", 0.94)],
            "Pick atlas. On 1,000 images, none is clearly",
            "most",
        ),
        ([row("eabs", 0.95), row("atlas", 0.9)], "Pick eabs. It is the most accurate", "proves"),
        (
            [row("atlas", 0.96), row("cnn", 0.95)],
            "none is clearly more accurate",
            "the most accurate",
        ),
        (
            [row("atlas", 0.9), row("cnn", 0.97)],
            "For those, take atlas, which has 90.0%",
            "Pick atlas",
        ),
        ([row("atlas", 0.95), row("cnn", 0.95, 0.6)], "none did clearly better", "cnn is"),
        (
            [row("atlas", 0.95), row("cnn", 0.95, 0.8)],
            "cnn is clearly better: 80% against 50%",
            "best",
        ),
        ([row("atlas", 0.95), row("cnn", 0.95, 0.8, flagged=True)], "none did clearly", "80%"),
        (
            [row("atlas", 0.95, 0.8), row("cnn", 0.95, speed=1.2)],
            "stood the attack best",
            "fastest",
        ),
        ([row("eabs", 0.95), row("cnn", 0.95, 0.8, speed=9)], "Pick cnn", "fastest"),
        ([row("eabs", 0.95), row("cnn", 0.95, speed=9)], "The fastest is cnn, at 9.0", "Pick cnn"),
    ],
)
def test_the_advice_concludes_nothing_inside_the_intervals(rows, said, unsaid):
    advice = " ".join(advise(rows))
    assert said in advice
    assert unsaid not in advice
