"""What follows a first model: checking the data, training further, and watching a run."""

import csv
import hashlib
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import METHODS, NAMES, OLD, shapes, trained, write_pictures
from PIL import Image

import anasyn
from anasyn import AnasynError, Atlas
from anasyn.api import checking
from anasyn.training import checkpoints


@pytest.fixture
def quick_check(monkeypatch):
    monkeypatch.setattr(checking, "choose_lens", lambda *_: Atlas(lens="subspace", updates=5))


def digests(folder):
    return {f: hashlib.sha256(f.read_bytes()).digest() for f in folder.rglob("*") if f.is_file()}


def test_check_finds_wrong_labels_in_arrays(quick_check):
    images, labels = shapes(20)
    labels[[5, 42]] = "post", "bar"
    result = anasyn.check(images, labels, progress=False)
    assert {(s.index, s.label, s.suggested) for s in result.suspects[:2]} == {
        (5, "post", "dot"),
        (42, "bar", "frame"),
    }
    assert len(result.suspects) < 5
    assert result.suspects[0].margin >= result.suspects[1].margin > 0
    assert result.classes == {"bar": 21, "dot": 19, "frame": 19, "post": 21}
    assert (result.copies, result.unchecked, result.suspects[0].file) == ([], 0, None)
    own, suggested = result.drawings(0)
    image = result.image(result.suspects[0])
    assert np.linalg.norm(suggested - image) < np.linalg.norm(own - image)


def test_check_counts_what_it_cannot_judge(quick_check):
    images, labels = shapes(6)
    assert anasyn.check(images[:4], labels[:4], progress=False).unchecked == 4
    labels[0] = "lone"
    result = anasyn.check(images, labels, progress=False)
    assert result.unchecked == 1
    assert 0 not in [suspect.index for suspect in result.suspects]


def test_check_names_files_and_copies_and_changes_nothing(quick_check, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "set/train", *shapes(16))
    write_pictures(tmp_path / "set/test", *shapes(2, seed=1))
    shutil.copy("set/train/bar/0.png", "set/train/dot/=again.png")
    shutil.copy("set/train/post/3.png", "set/test/post/leak.png")
    shutil.move("set/test/frame/2.png", "set/test/bar/moved.png")
    before = digests(tmp_path / "set")
    code, out, errors = run("check", "set", "--json", "--out", "checked")
    summary = json.loads(out)
    assert (code, digests(tmp_path / "set")) == (0, before)
    assert "a folder for each class" in errors
    assert {(s["file"], s["split"], s["suggested"]) for s in summary["suspects"]} == {
        ("set/train/dot/=again.png", "train", "bar"),
        ("set/test/bar/moved.png", "test", "frame"),
    }
    assert [
        ([one["file"] for one in some["images"]], some["across_classes"], some["across_splits"])
        for some in summary["copies"]
    ] == [
        (["set/train/bar/0.png", "set/train/dot/=again.png"], True, False),
        (["set/train/post/3.png", "set/test/post/leak.png"], False, True),
    ]
    assert json.loads((tmp_path / "checked/check.json").read_text()) == summary
    with (tmp_path / "checked/suspects.csv").open() as file:
        assert [r["file"] for r in csv.DictReader(file)] == [s["file"] for s in summary["suspects"]]
    assert "set/test/bar/moved.png" in run("check", "set")[1]
    assert "spoil the data" in run("check", "set", "--out", "set/checked")[2]


def test_pictures_in_a_zip_file_are_named_by_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for file in write_pictures(tmp_path / "set", *shapes(4)):
            archive.write(file, file.relative_to(tmp_path))
    test = anasyn.load_data(tmp_path / "set.zip").test
    for file, label, image in zip(test.files, test.labels, test.images, strict=True):
        assert file.startswith(f"{tmp_path}/set.zip/set/{label}/")
        assert np.array_equal(Image.open(file.replace("set.zip/", "")), image[0])


@pytest.mark.parametrize("name", ["atlas", "atlas-shapes", "atlas-linear"])
def test_an_atlas_continues_with_a_new_class(name, tmp_path):
    (images, labels), (new_images, new_labels) = shapes(), shapes(seed=2)
    known = labels != "dot"  # not the last, so that the others' places change
    first = anasyn.fit(images[known], labels[known], METHODS[name], progress=False)
    first.save(tmp_path / "first")
    config = Atlas(start=tmp_path / "first", updates=0)
    same = anasyn.fit(new_images, new_labels, config, progress=False)
    assert same.classes.tolist() == NAMES.tolist()
    assert replace(same.config, start=None, updates=first.config.updates) == first.config
    energies = same.classify(images).energies[:, [0, 2, 3]]
    np.testing.assert_allclose(energies, first.classify(images).energies, rtol=0.05, atol=0.5)

    model = anasyn.fit(new_images, new_labels, replace(config, updates=20), progress=False)
    evaluation = anasyn.evaluate(model, images, labels, progress=False)
    assert (evaluation.seen_left_out, evaluation.accuracy) == (36, 1)


def test_a_continued_atlas_takes_the_first_ones_size_split_and_a_share_of_the_updates(
    run, tmp_path
):
    write_pictures(tmp_path / "set", *shapes(height=16, width=20))
    common = "train", tmp_path / "set", "--out"
    run(*common, tmp_path / "first", "--size", 10, "--lens", "subspace", "--seed", 3)
    assert run(*common, tmp_path / "second", "--start", tmp_path / "first")[0] == 0
    first, second = (anasyn.load(tmp_path / name) for name in ("first", "second"))
    assert (second.shape, second.record.validation_seed) == ((1, 8, 10), 3)
    assert second.config.updates == 0.3 * first.config.updates


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"classes": 3}, {}, "classes that the data lacks: 'post'"),
        ({"height": 9}, {}, "model.prepare"),
        ({}, {"lens": "shapes"}, "built with --lens subspace"),
        ({}, {"rank": 1}, "built with --rank"),
        ({}, {"mirror": True}, "mirror is for a trained lens"),
    ],
)
def test_what_a_continued_atlas_cannot_change(data, settings, message, tmp_path):
    trained("atlas").save(tmp_path / "first")
    with pytest.raises(AnasynError, match=message):
        anasyn.fit(*shapes(**data), Atlas(start=tmp_path / "first", **settings))


def test_an_atlas_that_cannot_tell_what_it_saw_is_not_continued():
    old = next(OLD.rglob("atlas*.safetensors"))
    images = torch.zeros(4, *anasyn.load(old).shape)
    with pytest.raises(AnasynError, match="Train a new one"):
        anasyn.fit(images, NAMES, Atlas(start=old))


def test_train_all_uses_the_held_out_quarter_but_no_test_split(run, tmp_path, shapes_file):
    write_pictures(tmp_path / "set", *shapes())
    for data, flags, count in [
        ("set", [], 36),
        ("set", ["--all"], 48),
        (shapes_file, ["--all"], 48),
    ]:
        code, _, errors = run(
            "train", tmp_path / data, "--updates", 0, "--out", tmp_path / "m", *flags
        )
        assert (code, len(anasyn.load(tmp_path / "m").seen)) == (0, count)
        assert ("Held-out accuracy" in errors) == ((data, flags) != ("set", ["--all"]))


@pytest.mark.parametrize("name", ["atlas", "atlas-textures", "tree"])
def test_on_update_follows_the_final_run_and_changes_nothing(name, capsys):
    updates, total = [], METHODS[name].updates
    model = anasyn.fit(*shapes(), METHODS[name], on_update=updates.append)
    assert model.saved().to_bytes() == trained(name).saved().to_bytes()
    assert [(u.number, u.total) for u in updates] == [(n + 1, total) for n in range(total)]
    measured = [(u.number, u.accuracy) for u in updates if u.accuracy is not None]
    assert measured == [(point.update, point.accuracy) for point in model.record.history]
    assert measured[-1] == (total, 1.0)
    assert model.record.history[0].loss == pytest.approx(np.mean([u.loss for u in updates[:50]]))
    assert "validation accuracy 100.0%" in capsys.readouterr().err


def test_the_history_outlasts_a_stop_and_a_file(tmp_path, monkeypatch):
    def stop(update):
        if update.number == 70:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    arguments, options = (*shapes(), METHODS["atlas-shapes"]), {"checkpoint": tmp_path / "saved"}
    with pytest.raises(KeyboardInterrupt):
        anasyn.fit(*arguments, **options, on_update=stop)
    anasyn.fit(*arguments, **options).save(tmp_path / "model")
    assert anasyn.load(tmp_path / "model").record == trained("atlas-shapes").record


@pytest.mark.parametrize("name", ["atlas", "colour"])
def test_prepare_gives_what_a_file_would(name, tmp_path):
    model = trained(name) if name == "atlas" else anasyn.fit(*shapes(channels=3), Atlas(updates=0))
    rng = np.random.default_rng(0)
    frames = [rng.integers(256, size=s, dtype=np.uint8) for s in [(48, 64, 3), (5, 7), (8, 10, 3)]]
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(file := tmp_path / f"{number}.png")
        expected = model.prepare(file)
        assert model.classify(expected).energies.tolist() == model.classify(file).energies.tolist()
        channels_first = torch.tensor(np.atleast_3d(frame)).permute(2, 0, 1)
        for form in (
            frame,
            frame / 255,
            frame[None],
            [frame],
            channels_first[None],
            [channels_first],
        ):
            torch.testing.assert_close(model.prepare(form), expected)
    assert model(model.prepare(frames)).shape == (3, 4)
    assert model.prepare(np.zeros((0, 20, 20), np.uint8)).shape == (0, *model.shape)
    with pytest.raises(AnasynError, match=r"48x64 colour.*model\.prepare"):
        model.predict(frames[0][None])
    for wrong, message in [
        (frames[0].astype(float), "Divide by 255"),
        ([[0.0] * 5] * 5, "NHW"),
        (np.zeros((9, 9, 4)), "1 or 3 channels"),
        (torch.zeros(3, 9, 9), "one colour frame or three grey"),
    ]:
        with pytest.raises(AnasynError, match=message):
            model.prepare(wrong)
