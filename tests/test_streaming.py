"""`anasyn predict` on more files than one batch holds."""

import csv
import json
import multiprocessing

import pytest
from conftest import shapes, trained, write_pictures

from anasyn.api import prediction
from anasyn.data import streams
from anasyn.pipelines.atlas import AtlasPipeline


@pytest.fixture
def files(tmp_path, monkeypatch):
    """In five batches, which two other processes decode in tasks of another length."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AtlasPipeline, "batch_size", 10)
    monkeypatch.setattr(streams, "FILES_PER_TASK", 3)
    monkeypatch.setattr(streams, "TASKS_AHEAD", 1)
    monkeypatch.setattr(prediction.torch, "get_num_threads", lambda: 2)
    trained("atlas").save("model")
    written = write_pictures(tmp_path / "pics", *shapes(seed=1))
    return sorted(str(file.relative_to(tmp_path)) for file in written)


def test_every_form_of_output_has_each_file_once_and_in_order(files, run, tmp_path):
    expected = list(zip(files, trained("atlas").predict(files).tolist(), strict=True))
    records = json.loads(run("predict", "model", "pics", "--json", "--out", "out.csv")[1])
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        for rows in (records, csv.DictReader(file)):
            assert [(row["file"], row["label"]) for row in rows] == expected
    lines = run("predict", "model", "pics")[1].splitlines()
    assert [tuple(line.split()[:2]) for line in lines] == [("file", "label"), *expected]
    assert len(set(map(len, lines))) == 1


def test_a_late_bad_file_is_named_and_spoils_no_earlier_result(files, run, tmp_path):
    (tmp_path / files[-1]).write_bytes(b"no picture")
    (tmp_path / "out.csv").write_text("earlier")
    code, out, errors = run("predict", "model", "pics", "--json", "--out", "out.csv")
    assert (code, (tmp_path / "out.csv").read_text()) == (2, "earlier")
    assert f"error: {files[-1]} cannot be read as an image" in errors
    assert files[0] in out  # it was written as it came
    with pytest.raises(json.JSONDecodeError):
        json.loads(out)
    assert not list(tmp_path.glob(".*")) and not multiprocessing.active_children()


def test_the_output_may_not_be_a_file_that_another_process_would_read(files, run):
    assert "overwrite an input" in run("predict", "model", "pics", "--out", files[-1])[2]
