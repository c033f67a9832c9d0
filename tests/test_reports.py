from html.parser import HTMLParser

import numpy as np
import pytest
from conftest import METHODS, shapes, trained
from PIL import Image

from anasyn.api import comparison
from anasyn.report.advice import advise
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


@pytest.mark.filterwarnings("error:Glyph")
def test_the_report_is_self_contained_and_names_stay_text(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "config_type", lambda name: lambda: METHODS[name])
    test_labels = np.tile(HOSTILE, 2)
    test_labels[0] = HOSTILE[1]
    arrays = {"x_train": shapes()[0], "y_train": np.tile(HOSTILE, 12)}
    np.savez("set.npz", **arrays, x_test=shapes(2, seed=1)[0], y_test=test_labels)
    (tmp_path / "set-comparison").mkdir()
    (tmp_path / "set-comparison" / "report.html").write_text("finished")
    assert (
        run("compare", "set.npz", "--methods", "tree,atlas", "--limit", 2, "--updates", 100)[0] == 0
    )
    assert (tmp_path / "set-comparison" / "report.html").read_text() == "finished"
    page = Page((tmp_path / "set-comparison-2" / "report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert all(address.startswith(("data:image/png", "#")) for address in page.addresses)
    assert f"{HOSTILE[1]} taken for {HOSTILE[0]}" in page.text
    assert all(name in page.text for name in [*HOSTILE, "Pick atlas", "87.5%"])


@pytest.mark.parametrize("name", ["tree", "code", "atlas"])
def test_explain_writes_a_picture(name, run, tmp_path):
    trained(name).save(tmp_path / "model")
    file = tmp_path / "$\\oops$.png"
    Image.fromarray((255 * shapes(1, seed=1)[0][2, 0]).astype(np.uint8)).save(file)
    code, out, _ = run("explain", tmp_path / "model", file, "--out", tmp_path / "why.png")
    picture = Image.open(tmp_path / "why.png")
    assert (code, out.split(",")[0]) == (0, f"{file}: frame")
    assert np.asarray(picture).std() > 10
    assert (picture.height > 300) == (name != "atlas")


def test_names_in_pictures():
    assert listed(range(5), 20) == "0 1 2 3 4"
    assert listed(["cat", "dog", "fox", "yak"], 12) == "cat, dog +2"
    assert legible("é\U0010fffd") == "é\\U0010fffd"


@pytest.mark.parametrize(("accuracy", "pick"), [(0.945, "atlas"), (0.9, "eabs")])
def test_the_advice_prefers_a_proof_only_if_it_costs_no_clear_accuracy(accuracy, pick):
    attack = {"robust_accuracy": 0.5, "images": 9}
    shared = {"images": 1000, "images_per_second": 1, "attacks": [attack]}
    summaries = [
        shared | {"method": "eabs", "accuracy": 0.95},
        shared | {"method": "atlas", "accuracy": accuracy},
    ]
    assert advise(summaries)[0].startswith(f"Pick {pick}.")


def test_calibration_error():
    confidences, right = np.array([0.9] * 10 + [0.5] * 10), np.arange(20) % 2 == 0
    assert calibration_error(confidences, right) == pytest.approx(0.2)
