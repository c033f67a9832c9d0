import json
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import METHODS, shapes

import anasyn
from anasyn import ABS, EABS, AnasynError, Atlas
from anasyn.grouping.groups import Grouping
from anasyn.robustness.norms import L2
from anasyn.robustness.pgd import differentiate, pgd
from anasyn.training import autoencoders, checkpoints, discriminative, loop, objectives
from anasyn.training.batches import Sampler, augment

IMAGES, LABELS = shapes()

# Trains from the command line, and sends itself a signal while the second checkpoint is half
# written, or just before it.
STOPPED = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
from anasyn.cli.app import main
from anasyn.training import checkpoints, loop
checkpoints.SECONDS_BETWEEN_SAVES, loop.ROUND = 0, 5
writes = iter([os.fsync, lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), {signal}))])
os.fsync = lambda file: next(writes)(file)
main(sys.argv[1:])
"""


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(loop, "ROUND", 5)


@pytest.mark.parametrize(
    ("stop", "code", "flags"),
    [
        (signal.SIGKILL, -9, "--method eabs --bank 9"),
        (signal.SIGINT, 130, "--method abs --bank 9 --preset paper --steps 1"),
        (signal.SIGKILL, -9, "--lens subspace"),
        (signal.SIGKILL, -9, "--lens shapes --width 4"),
    ],
)
def test_a_stopped_run_ends_as_an_unbroken_one(
    stop, code, flags, run, shapes_file, tmp_path, short_rounds
):
    command = ["train", str(shapes_file), "--updates", "12", *flags.split(), "--out"]
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    script = STOPPED.format(signal=int(stop))
    result = subprocess.run([sys.executable, "-c", script, *command, stopped], capture_output=True)
    assert result.returncode == code
    assert b"Traceback" not in result.stderr
    assert not stopped.exists()
    assert "Continuing from update 5 " in run(*command, stopped)[2]
    run(*command, whole)
    assert stopped.read_bytes() == whole.read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": 1 - IMAGES}, "other data"),
        ({"labels": np.roll(LABELS, 1)}, "other data"),
        ({"seed": 1}, "seed was 0, is 1"),
        ({"method": ABS(updates=3)}, "updates was 2, is 3"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, message, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    path = tmp_path / "checkpoint"
    call = {"images": IMAGES, "labels": LABELS, "method": ABS(updates=2), "checkpoint": path}
    anasyn.fit(**call)
    saved = path.read_bytes()
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(**call | change)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    "config", [ABS, EABS, partial(Atlas, lens="subspace"), partial(Atlas, lens="shapes")]
)
@pytest.mark.parametrize("rate", [500, 1e20])
def test_a_diverged_run_stops_with_the_cause(config, rate, short_rounds):
    with pytest.raises(AnasynError, match=r"diverged.*learning rate"):
        anasyn.fit(IMAGES, LABELS, config(updates=60, learning_rate=rate))


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES, ["a"] * len(IMAGES), "only the class 'a'"),
        (IMAGES[:0], LABELS[:0], "no images"),
        (IMAGES, LABELS[1:], "one label per image"),
        (IMAGES[:2], [1, "a"], "mix int and str"),
        (IMAGES[:2], [1, np.nan], "NaN"),
        (np.zeros((2, 300, 300)), [0, 1], "limit is 128"),
    ],
)
def test_bad_training_data(images, labels, message):
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(images, labels)


@pytest.mark.parametrize("names", [[7, -3], ["é", "b"], [True, False], [0.5, 2.0]])
def test_labels_keep_their_type_and_one_image_a_class_is_enough(names, tmp_path):
    with torch.inference_mode():
        anasyn.fit(IMAGES[:2], names, ABS(updates=2)).save(tmp_path / "model")
    assert json.dumps(anasyn.load(tmp_path / "model").classes.tolist()) == json.dumps(sorted(names))


@pytest.mark.parametrize(
    "off",
    [
        {"discriminator": False},
        {"shared_encoder": False},
        {"discriminative": False, "attack_radius": 0},
        {"attack_radius": 0},
        {"kl": False},
    ],
)
def test_each_of_eabs_changes_alters_what_is_learned(off, short_rounds):
    config = replace(METHODS["eabs"], updates=10, attack_radius=0.5)
    on, off = (
        anasyn.fit(IMAGES, LABELS, c).pipeline.generator.state_dict()
        for c in (config, replace(config, **off))
    )
    assert not on["decoders.paint"].equal(off["decoders.paint"])


def test_adversarial_training_keeps_more_images_under_attack():
    images, _ = shapes(10, seed=1)
    x, class_ids = torch.from_numpy(images).flatten(1), torch.arange(40) % 4

    def robust_share(radius):
        model = anasyn.fit(IMAGES, LABELS, replace(METHODS["eabs"], attack_radius=radius))

        def margins(points):
            energies = model.pipeline(points).values
            others = energies.scatter(1, class_ids[:, None], torch.inf).amin(1)
            return others - energies[torch.arange(40), class_ids]

        margin = partial(differentiate, margins)
        return pgd(margin, x, L2(model.shape), 1.5, 5).margins.gt(0).float().mean()

    assert robust_share(1.0) > robust_share(0) + 0.05


def test_the_sampler_weighs_classes_alike_within_any_group():
    targets = torch.tensor([0] * 500 + [1] * 10 + [2] * 100)
    membership = torch.tensor([[True, True, False], [False, False, True]])
    sampler = Sampler(
        targets.float()[:, None, None, None], targets, Grouping(membership, torch.zeros(2)), 240
    )
    groups, images, class_ids = sampler.draw(torch.Generator().manual_seed(0))
    assert groups.tolist() == [0, 0, 1]
    assert 0.35 < images[:2].mean() < 0.65
    assert (images[2] == 2).all()
    assert images.flatten(1).equal(class_ids.float())


@pytest.mark.parametrize(
    ("config", "norm", "steps", "pairs"),
    [
        (EABS(attack="linf:8/255", attack_steps=3, rivals=1), "Linf", 3, 2),
        (EABS(attack_radius=8 / 255, binary=True), "Linf", 1, 3),
        (anasyn.Latent(attack_radius=8 / 255, rivals=9), "L2", 1, 4),
        (
            anasyn.Code(
                attack="l2:8/255",
                attack_steps=2,
                rivals=9,
                codebook=[[0, 0], [0, 1], [1, 0], [1, 1]],
            ),
            "L2",
            2,
            2,
        ),
    ],
)
def test_training_is_attacked_as_it_was_asked(config, norm, steps, pairs, monkeypatch):
    def spy(margin, images, *settings):
        walked = pgd(margin, images, *settings)
        calls.append((type(settings[0]).__name__, *settings[1:]))
        assert settings[0].size(walked.last - images).max() <= 8 / 255 + 1e-6
        return walked

    def counting(loss, targets, pairs, *rest):
        counts.add(len(pairs.groups) / len(targets))
        return margins(loss, targets, pairs, *rest)

    calls, counts, margins = [], set(), discriminative.DiscriminativeLoss._margins
    monkeypatch.setattr(discriminative, "pgd", spy)
    monkeypatch.setattr(objectives.AutoencoderObjective, "MAX_CONTESTED", 1)
    monkeypatch.setattr(discriminative.DiscriminativeLoss, "_margins", counting)
    anasyn.fit(*shapes(), replace(config, updates=2, bank=4), progress=False)
    assert (calls, counts) == ([(norm, 8 / 255, steps)] * 2, {pairs})


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"attack": "linf:8"}, "linf:8/255"), ({"attack": "l2:1", "attack_radius": 1}, "not both")],
)
@pytest.mark.parametrize("kind", [EABS, anasyn.Atlas])
def test_a_threat_for_training_is_checked_first(kind, settings, message):
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(*shapes(), kind(**settings))


@pytest.mark.parametrize(("updates", "contested"), [(100, 50), (2000, 480), (16_000, 2400)])
def test_a_long_run_meets_its_rivals_only_at_its_end(updates, contested, monkeypatch):
    starts = []
    monkeypatch.setattr(
        autoencoders, "optimise", lambda *a, **_: starts.append(a[1].contested_from)
    )
    monkeypatch.setattr("anasyn.training.calibration.ENOUGH_HELD_OUT", 0)
    anasyn.fit(IMAGES, LABELS, EABS(updates=updates, bank=4), progress=False)
    assert starts == [pytest.approx(1 - contested / updates)]


def test_groups_compete_only_within_their_contest():
    bits = torch.tensor([[1, 1, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0]]).bool()
    groups = torch.tensor([0, 3])
    assert Grouping(bits, torch.tensor([0, 0, 1, 1])).contenders(groups).tolist() == [
        [0, 1],
        [3, 2],
    ]
    assert Grouping.flat(4).contenders(groups).tolist() == [[0, 1, 2, 3], [3, 0, 1, 2]]


def test_augmentation_moves_images_but_never_mirrors_them():
    images = torch.zeros(200, 1, 12, 20)
    images[..., :4, :6] = 1
    moved = augment(images, 1.0, torch.Generator().manual_seed(0))
    assert (moved - images).abs().amax((1, 2, 3)).gt(0.1).float().mean() > 0.5
    assert moved[..., 8:, :].max() == moved[..., 11:].max() == 0
