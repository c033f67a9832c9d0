"""No score is flattered by images that the model was trained on."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from conftest import OLD, SHARED, shapes, write_pictures
from PIL import Image, ImageOps

import anasyn
from anasyn import AnasynError, Atlas, load_data
from anasyn.data.copies import fingerprints, has_copy_in, link_copies
from anasyn.data.images import as_tensor
from anasyn.data.splits import Split

IMAGES, LABELS = shapes(12, height=24, width=24)


def as_jpeg(picture):
    picture.save(buffer := io.BytesIO(), "JPEG")
    return Image.open(buffer)


CHANGES = {
    "jpeg": as_jpeg,
    "enlarged": lambda picture: picture.resize((100, 100)),
    "shrunk": lambda picture: picture.resize((21, 21)),
    "inverted": ImageOps.invert,
    "all": lambda picture: as_jpeg(ImageOps.invert(picture).resize((70, 70))).convert("RGB"),
}


def scored(run, model, data, *flags):
    code, out, errors = run("evaluate", model, data, "--json", *flags)
    assert code == 0, errors
    summary = json.loads(out)
    return summary["images"], summary["seen_left_out"], summary["seen_scored"]


@pytest.fixture
def model(run, tmp_path):
    write_pictures(tmp_path / "flat", IMAGES, LABELS)
    run("train", tmp_path / "flat", "--updates", 0, "--out", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("change", CHANGES)
def test_copies_of_the_training_images_are_left_out(change, model, run, tmp_path):
    for file in (tmp_path / "flat").rglob("*.png"):
        CHANGES[change](Image.open(file)).save(file)
    assert scored(run, model, tmp_path / "flat") == (12, 36, 0)


def test_a_test_split_is_not_believed(model, run, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(tmp_path / "flat", tmp_path / "divided" / split)
    assert scored(run, model, tmp_path / "divided") == (12, 36, 0)
    run("train", tmp_path / "divided", "--updates", 0, "--out", model)
    assert "trained on all 48" in run("evaluate", model, tmp_path / "divided")[2]


def test_from_python():
    model = anasyn.fit(IMAGES[:20], LABELS[:20], Atlas(updates=0))
    assert anasyn.evaluate(model, IMAGES, LABELS).indices.tolist() == list(range(20, 48))
    assert anasyn.evaluate(model, IMAGES, LABELS, groups=np.arange(48) // 8).seen_left_out == 24
    assert anasyn.evaluate(model, IMAGES, LABELS, include_seen=True).seen_scored == 20
    assert anasyn.evaluate(model, IMAGES[:20], LABELS[:20]).seen_scored == 20


def test_a_published_split_is_scored_whole(mnist):
    model = anasyn.load("mnist-atlas")
    model.seen = fingerprints(mnist.test.images[:7])
    evaluation = anasyn.evaluate(model, mnist.test.images, mnist.test.labels)
    assert len(evaluation.labels) == 10_000
    assert 7 <= evaluation.seen_scored < 7 + 0.005 * 10_000


def test_the_shipped_models_know_their_training_images(mnist):
    images = torch.cat([mnist.train.images[:30], mnist.test.images[:30]])
    labels = np.r_[mnist.train.labels[:30], mnist.test.labels[:30]]
    assert anasyn.evaluate(anasyn.load("mnist-atlas"), images, labels).seen_left_out == 30


def test_png_and_jpeg_copies_stay_on_one_side(tmp_path):
    for file in write_pictures(tmp_path, IMAGES, LABELS):
        Image.open(file).save(file.with_suffix(".jpg"))
    train, test, _ = load_data(tmp_path)
    assert len(test) == 24
    assert torch.cdist(*(part.images.flatten(1) / 255 for part in (train, test))).min() > 2


def test_plain_images_are_copies_only_if_they_are_equal():
    flat = torch.tensor([0, 90, 90, 255], dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 1, 20, 20)
    assert Split(flat, np.zeros(4)).units(link_copies(flat)).tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize("name", ["mnist", "omniglot.npz", "hands.zip"])
def test_real_images_are_distinct_and_their_copies_are_found(name):
    if not (SHARED / name).exists():
        pytest.skip("the data is not beside the checkout")
    data = load_data(SHARED / name).train
    data = data[torch.arange(min(len(data), 5000))]
    units = data.units(link_copies(data.images))
    assert (np.bincount(units)[units] > 1).mean() < 0.005
    pictures = [Image.fromarray(x.permute(1, 2, 0).squeeze().numpy()) for x in data.images[:200]]
    for change in CHANGES.values():
        copies = as_tensor([change(picture) for picture in pictures], data.shape)
        assert has_copy_in(copies, fingerprints(data.images)).mean() >= 0.98


@pytest.mark.parametrize("groups", [None, np.arange(2100) // 4 * 7 % 2100])
def test_new_images_hardly_move_the_old_ones(groups):
    images, labels = shapes(525)
    data = Split.of(images, labels, groups=groups)
    before, after = (data[torch.arange(count)].hold_out(0.25, 0)[1] for count in (2000, 2100))
    assert torch.isin(before, after).float().mean() >= 0.95
    assert torch.isin(after[after < 2000], before).float().mean() >= 0.95


def test_the_size_and_the_files_names_do_not_choose_the_test_split(tmp_path):
    write_pictures(tmp_path / "a", IMAGES, LABELS)
    write_pictures(tmp_path / "b", IMAGES[::-1], LABELS[::-1])
    small, large = load_data(tmp_path / "a", size=12).test, load_data(tmp_path / "b").test
    shrunk = as_tensor([Image.fromarray(image[0].numpy()) for image in large.images], small.shape)
    assert sorted(shrunk.tolist()) == sorted(small.images.tolist())


def test_with_no_fingerprints_the_held_out_quarter_is_scored(model, run, tmp_path):
    loaded = anasyn.load(model)
    loaded.seen = None
    loaded.save(model)
    assert scored(run, model, tmp_path / "flat") == (12, 0, None)


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
@pytest.mark.parametrize("keeps_fingerprints", [True, False])
def test_an_old_model_is_never_scored_on_its_training_images(
    folder, keeps_fingerprints, run, tmp_path
):
    (images, labels), model = shapes(), anasyn.load(OLD / folder / "atlas.safetensors")
    model.seen = model.seen if keeps_fingerprints else None
    model.save(tmp_path / "model")
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    trained_on = np.load(OLD / folder / "answers.npz")["atlas/trained on"]
    given, evaluate = [], anasyn.evaluate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            anasyn, "evaluate", lambda *a, **k: given.append(evaluate(*a, **k)) or given[0]
        )
        assert scored(run, tmp_path / "model", tmp_path / "set.npz")[0] == 12
    np.testing.assert_array_equal(given[0].images, np.delete(images, trained_on, axis=0))

    test = load_data(tmp_path / "set.npz").test
    if model.seen is None:
        with pytest.raises(AnasynError, match="anasyn evaluate"):
            anasyn.evaluate(model, test.images, test.labels)
    else:
        unseen = anasyn.evaluate(model, test.images, test.labels).images
        assert not (unseen[:, None] == images[trained_on]).all((2, 3, 4)).any()
