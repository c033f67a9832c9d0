import csv
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from conftest import METHODS, shapes, trained, write_pictures
from PIL import Image

import anasyn
from anasyn.api import checking, comparison
from anasyn.data.images import Shape
from anasyn.report import html
from anasyn.report.figures import legible, listed
from anasyn.robustness.accuracy import calibration_error

HOSTILE = np.array(["<script>x</script>", r"$\oops$", '"><img src=x>', "猫 é"])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def safe_page(folder):
    page = Page((folder / "report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert all(address.startswith(("data:image/png", "#")) for address in page.addresses)
    return page


@pytest.mark.filterwarnings("error:Glyph")
def test_the_report_is_self_contained_and_names_stay_text(
    run, brief_attacks, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "config_type", lambda name: lambda: METHODS[name])
    test_labels = np.tile(HOSTILE, 2)
    test_labels[0] = HOSTILE[1]
    arrays = {"x_train": shapes()[0], "y_train": np.tile(HOSTILE, 12)}
    np.savez("set.npz", **arrays, x_test=shapes(2, seed=1)[0], y_test=test_labels)
    (tmp_path / "set-comparison").mkdir()
    (tmp_path / "set-comparison" / "report.html").write_text("finished")
    flags = "--methods", "tree,atlas", "--limit", 2, "--updates", 100, "--no-rivals"
    assert run("compare", "set.npz", *flags)[0] == 0
    assert (tmp_path / "set-comparison" / "report.html").read_text() == "finished"
    page = safe_page(tmp_path / "set-comparison-2")
    assert f"{HOSTILE[1]} taken for {HOSTILE[0]}" in page.text
    assert all(name in page.text for name in [*HOSTILE, "Pick atlas", "87.5%"])


def test_an_evaluations_page_and_table_name_the_files(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained("atlas").save("model")
    files = write_pictures(tmp_path / "new", *shapes(3, seed=1))
    files[1].rename("new/bar/<img src=x>.png")
    write_pictures(tmp_path / "new", np.indices((1, 1, 8, 10)).sum(0) % 2, ["=board"])
    assert run("evaluate", "model", "new", "--attack", "l2:0.1", "--out", "audit")[0] == 0
    text = " ".join(safe_page(tmp_path / "audit").text.split())
    assert "bar taken for dot" in text
    for part in ("new/bar/<img src=x>.png", "91.7% of 12", "bar475.0%", "=board", "Training"):
        assert part in text
    with (tmp_path / "audit/images.csv").open() as file:
        rows = {row.pop("file"): row for row in csv.DictReader(file)}
    assert rows.keys() == {str(file) for file in Path("new").rglob("*.png")}
    wrong, right, strange = (rows[f"new/{n}.png"] for n in ("bar/<img src=x>", "bar/0", "=board/0"))
    assert (wrong["prediction"], wrong["correct"], wrong["l2:0.1 proved radius"]) == (
        "dot",
        "False",
        "0.0",
    )
    assert float(right["l2:0.1 proved radius"]) > 1
    assert (strange["label"], strange["correct"], strange["rejected"]) == ("'=board", "", "True")


def test_a_checks_page_keeps_names_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(
        checking, "choose_lens", lambda *_: anasyn.Atlas(lens="subspace", updates=0)
    )
    images, labels = shapes()[0], np.tile(HOSTILE, 12)
    images[2] = images[0]
    anasyn.check(images, labels, out=tmp_path, progress=False)
    text = safe_page(tmp_path).text
    assert f"Labelled {HOSTILE[2]}, but looks like {HOSTILE[0]}" in text
    assert "2 copies, in different classes" in text


@pytest.mark.parametrize("side", [8, 32, 128])
def test_a_pages_pictures_stay_within_its_size(side):
    noise = np.random.default_rng(0).random((3, side, side))
    assert html.affordable(Shape(3, side, side), 1) * len(html._picture(noise)) < 7_000_000


@pytest.mark.parametrize("name", ["tree", "code", "atlas"])
def test_explain_writes_a_picture(name, run, tmp_path):
    trained(name).save(tmp_path / "model")
    file = tmp_path / "$\\oops$.png"
    Image.fromarray((255 * shapes(1, seed=1)[0][2, 0]).astype(np.uint8)).save(file)
    code, out, _ = run("explain", tmp_path / "model", file, "--out", tmp_path / "why.png")
    picture = Image.open(tmp_path / "why.png")
    assert (code, out.split(",")[0]) == (0, f"{file}: frame")
    assert np.asarray(picture).std() > 10
    assert (picture.height > 350) == (name != "atlas")


def test_names_in_pictures():
    assert listed(range(5), 20) == "0 1 2 3 4"
    assert listed(["cat", "dog", "fox", "yak"], 12) == "cat, dog +2"
    assert legible("é\U0010fffd") == "é\\U0010fffd"


def test_calibration_error():
    confidences, right = np.array([0.9] * 10 + [0.5] * 10), np.arange(20) % 2 == 0
    assert calibration_error(confidences, right) == pytest.approx(0.2)
