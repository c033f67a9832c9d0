"""Other people's modules and functions, as they really come."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from test_attacks import linear_problem
from test_layouts import Pairs
from torch import nn

import anasyn
from anasyn import AnasynError

MODULE, IMAGES, LABELS = linear_problem()
BRIEF = anasyn.Preset(steps=8, rivals=3, restarts=0, queries=5, checked=12, exhaustive=False)


def attacked(module, images=IMAGES):
    evaluation = anasyn.evaluate(module, images, LABELS, ["l2:0.25"], preset=BRIEF)
    return evaluation.accuracy, evaluation.attacks[0].robust.tolist(), evaluation.attacks[0].flagged


@pytest.fixture(scope="module")
def plain_result():
    return attacked(MODULE)


def exported(**options):
    return torch.export.export(MODULE, (IMAGES[:2],), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: MODULE(x),
        lambda: lambda x: (MODULE(x), x),
        lambda: lambda x: {"features": x.flatten(1), "logits": MODULE(x)},
        lambda: lambda x: SimpleNamespace(logits=MODULE(x)),
        lambda: lambda x: (5 * MODULE(x)).softmax(1),
        lambda: lambda x: MODULE(x.mul_(2).div_(2)),
        lambda: linear_problem()[0].half(),
        lambda: linear_problem()[0].double(),
        lambda: linear_problem()[0].double().forward,
        lambda: exported(dynamic_shapes=({0: torch.export.Dim.AUTO},)),
    ],
)
def test_every_form_gives_the_same_result(make, plain_result):
    assert attacked(make()) == plain_result
    assert 0 < np.mean(plain_result[1]) < 1


def test_images_in_bfloat16():
    assert attacked(MODULE, IMAGES.bfloat16())[0] == 1


def test_a_function_through_numpy_is_scored_and_flagged(capsys):
    accuracy, _, flagged = attacked(lambda x: MODULE(torch.from_numpy(x.numpy())).numpy())
    assert (accuracy, flagged) == (1, True)
    assert "no gradient" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda x: MODULE(x + 0.01 * torch.randn_like(x)), "is random"),
        (lambda: lambda x: MODULE(x * np.random.default_rng().random()), "is random"),
        (lambda: lambda x: nn.functional.dropout(MODULE(x)), "is random"),
        (lambda: lambda x: MODULE(x - x.mean(0)), "rest of the batch"),
        (lambda: lambda x: (x.flatten(1), MODULE(x)), r"a tuple with \(12, 36\) and \(12, 4\)"),
        (lambda: lambda x: MODULE(x)[:, 0], "a single logit"),
        (lambda: lambda x: MODULE(x) * torch.nan, "NaN"),
        (lambda: nn.Conv2d(3, 4, 3), r"failed on .* \(12, 1, 6, 6\).*3 channels"),
        (exported, "dynamic first axis"),
        (lambda: "model.pt", "A str cannot be evaluated"),
    ],
)
def test_what_is_wrong_is_named(make, message):
    with pytest.raises(AnasynError, match=message):
        attacked(make())


def test_a_datasets_labels_stay_positions():
    images, labels = np.eye(12, dtype=np.uint8)[:, :, None].repeat(12, 2), np.arange(12)
    data = Pairs(images, labels, sorted(map(str, range(12))))
    assert anasyn.evaluate(lambda x: x.sum((1, 3)), data).accuracy == 1


def test_pictures_keep_their_size_and_channels():
    shapes, grey = set(), Image.new("RGB", (96, 80), "grey")
    anasyn.evaluate(lambda x: shapes.add(x.shape[1:]) or x.flatten(1)[:, :2], [grey] * 2, [0, 1])
    assert shapes == {(3, 80, 96)}
    with pytest.raises(AnasynError, match="differ in size"):
        anasyn.evaluate(MODULE, [grey, grey.resize((9, 9))], [0, 1])
