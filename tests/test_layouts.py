"""Data that could be misread is read rightly, or refused with its cause and cure."""

import io
import json
import os
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from conftest import shapes
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import anasyn
from anasyn import AnasynError, load_data

PIXELS = (255 * shapes(30, classes=2, height=8, width=8)[0][:, 0]).astype(np.uint8)
LABELS = np.arange(60) % 2


class Pairs(Dataset):
    """Shaped like torchvision's ImageFolder: a label is a position in `classes`."""

    def __init__(self, images, labels, classes):
        self.images, self.labels, self.classes = images, labels, classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, number):
        return torch.from_numpy(self.images[number])[None] / 255, int(self.labels[number])


def png(number):
    Image.fromarray(PIXELS[number]).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def make(folder, pictures, **texts):
    """Two pictures in each of the folders in `pictures`, or one for a name that ends in .png."""
    names = [[p] if p.endswith(".png") else [f"{p}/0.png", f"{p}/1.png"] for p in pictures.split()]
    for number, name in enumerate(name for some in names for name in some):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(number))
    for name, text in texts.items():
        (folder / f"{name}.csv").write_text(text.replace(" ", "\n"), "utf-8")
    return folder


def counts(data):
    labels = [str(label) for split in data[:2] for label in split.labels.tolist()]
    return {label: labels.count(label) for label in labels}


INNERMOST = {"label_pattern": "([^/]+)/[^/]+$"}
TABLE = "file,label a/0.png,x a/1.png,y b/0.png,x b/1.png,y"


@pytest.mark.parametrize(
    ("pictures", "tables", "message", "cure", "expected"),
    [
        ("a b", {"t": TABLE}, "t.csv or from the folders", {"label_column": "label"}, "xxyy"),
        ("a b", {"t": TABLE}, "t.csv or from the folders", INNERMOST, "aabb"),
        ("trainSet/a trainSet/b test_set/a", {}, "split or a class", INNERMOST, "aaaabb"),
        ("2023/a 2023/b 2024/a 2024/b", {}, "could be 2023, 2024", INNERMOST, "aaaabbbb"),
        (
            "a/train a/test b/train b/test",
            {},
            "could be a, b",
            {"label_pattern": "^(.)/"},
            "aaaabbbb",
        ),
        ("x_1.png x_22.png y_3.png", {}, "--label-pattern", {"label_pattern": r"(.+)_\d+$"}, "xxy"),
        (
            "train/x.1.png train/y.2.png test/x.3.png",
            {},
            "no class",
            {"label_pattern": "^."},
            "xxy",
        ),
        (
            "a",
            {"t": "file,breed 0.png,x 1.png,y"},
            "--label-column",
            {"label_column": "Breed"},
            "xy",
        ),
        ("a", {"t": "id,label 0,x 1,y"}, "--file-column", {"file_column": "id"}, "xy"),
        (
            "a",
            {"t": "file,class,target 0,x,u 1,y,v"},
            "both class",
            {"label_column": "target"},
            "uv",
        ),
        (
            "a",
            {"t": "filename,X,Y 0.png,1,0 1.png,0,1"},
            "--label-column",
            {"label_column": "X"},
            "01",
        ),
    ],
)
def test_two_readings_are_refused_and_a_flag_cures_it(
    pictures, tables, message, cure, expected, tmp_path
):
    with pytest.raises(AnasynError, match=message):
        load_data(make(tmp_path, pictures, **tables))
    assert counts(load_data(tmp_path, **cure)) == {name: expected.count(name) for name in expected}


@pytest.mark.parametrize(
    ("pictures", "tables", "options", "message"),
    [
        ("train/a train/b val/images", {}, {}, "classes that training lacks: images"),
        ("train test unlabelled", {}, {}, "unlabelled lies beside"),
        ("train_images test_images", {}, {}, "split or a class"),
        ("ant ant. bee", {}, {}, "'ant' and 'ant.'"),
        ("sea_lion sea-lion", {}, {}, "Spell each class one way"),
        ("a", {"t": "file,label 0,ant 1,\uff41\uff4e\uff54"}, {}, "Spell each class one way"),
        ("a", {"t": "file,label 0,7 1,07"}, {}, "'07' and '7'"),
        ("a", {"t": "file,label 0,x 1,NaN"}, {}, "line 3 has no label"),
        ("a", {"t": "file,label 0,x 0,y"}, {}, "a second label"),
        ("a", {"one": TABLE, "two": TABLE}, {}, "both one.csv and two.csv"),
        ("a b", {}, {"label_column": "label"}, "for a CSV or parquet"),
        ("a b", {}, {"label_pattern": "(a"}, "not a regular expression"),
        ("a b", {}, {"label_pattern": "(x)_"}, "finds no label in 0.png"),
    ],
)
def test_refusals_name_their_cause(pictures, tables, options, message, tmp_path):
    with pytest.raises(AnasynError, match=message):
        load_data(make(tmp_path, pictures, **tables), **options)


@pytest.mark.parametrize(
    "labels", [["1", "5", "1,000", "5,000"], ["C", "C+", "C-", "c"], ["1.5", "15", "-1", "1"]]
)
def test_labels_that_only_look_alike_stay_apart(labels, tmp_path):
    rows = [f'{number}.png,"{label}"' for number, label in enumerate(labels)]
    make(tmp_path, "0.png 1.png 2.png 3.png", t=" ".join(["file,label", *rows]))
    assert counts(load_data(tmp_path)) == dict.fromkeys(labels, 1)


def test_train_says_what_it_read_passed_over_and_chose(run, tmp_path):
    rows = " ".join(f"{n}.png,{'xy'[n % 2]},{n}" for n in range(16))
    pictures = " ".join(f"train_images/{n}.png" for n in range(17)) + " test_images/t.png"
    make(tmp_path / "set", pictures, train=f"image,label,age {rows}", sample_submission="id,label")
    errors = run("train", tmp_path / "set", "--updates", 0, "--out", tmp_path / "model")[2]
    for said in (
        "(a table of files), as 8x8 grey images",
        "2 classes: x (8), y (8)",
        "12 images to train on. With no test split, 4 images are held out",
        "1 column: age",
        "3 files: sample_submission.csv, test_images/t.png, train_images/16.png",
        "Settings chosen from the data: --lens subspace --charts",
        "Held-out accuracy: 100.00% of 4 images",
    ):
        assert said in errors.replace(os.sep, "/")


def test_a_note_beside_class_folders_is_passed_over_and_named(tmp_path, capsys):
    assert counts(load_data(make(tmp_path, "a b", sizes="class,count a,2"))) == {"a": 2, "b": 2}
    assert "sizes.csv" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="it needs links and pipes")
@pytest.mark.parametrize("target", [".", "..", "../b", None])
def test_a_link_that_repeats_a_folder_or_a_pipe_is_refused(target, tmp_path):
    odd = make(tmp_path, "a b") / "a" / "odd"
    odd.symlink_to(target) if target else os.mkfifo(odd)
    with pytest.raises(AnasynError, match="odd"):
        load_data(tmp_path)


@pytest.mark.parametrize("width", [1, 3])
def test_very_narrow_pictures(width, tmp_path):
    for file in make(tmp_path, "a b").rglob("*.png"):
        Image.open(file).resize((width, 8)).save(file)
    train = load_data(tmp_path).train
    assert anasyn.fit(train.images, train.labels, anasyn.Atlas(updates=0)).shape == (1, 8, width)


@pytest.mark.parametrize(("encoding", "slash"), [("utf-8", "/"), ("utf-8", "\\"), ("gbk", "/")])
def test_names_in_a_zip_file(encoding, slash, tmp_path):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding, "replace"), self.flag_bits

    names = ["pêche", "狗"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n in range(4):
            name = slash.join(["set", unicodedata.normalize("NFD", names[n % 2]), f"{n}.png"])
            archive.writestr(Unflagged(name), png(n))
    if encoding == "utf-8":
        assert counts(load_data(tmp_path / "a.zip")) == dict.fromkeys(names, 2)
    else:
        with pytest.raises(AnasynError, match="not UTF-8"):
            load_data(tmp_path / "a.zip")


@pytest.mark.parametrize("keys", ["x_train y_train groups", "images labels groups_train"])
def test_an_npzs_groups_are_used_under_any_name(keys, tmp_path):
    np.savez(
        tmp_path / "a.npz",
        **dict(zip(keys.split(), (PIXELS, LABELS, np.arange(60) // 5), strict=True)),
    )
    train, test, _ = load_data(tmp_path / "a.npz")
    assert len(test) == 15 and set(train.groups).isdisjoint(test.groups)


def test_an_npzs_validation_arrays_train(tmp_path, capsys):
    arrays = {"weights": np.ones(3)}
    for split, rows in {"train": slice(30), "val": slice(30, 50), "test": slice(50, 60)}.items():
        arrays |= {f"{split}_images": PIXELS[rows], f"{split}_labels": LABELS[rows, None]}
    np.savez(tmp_path / "a.npz", **arrays)
    assert [len(split) for split in load_data(tmp_path / "a.npz")[:2]] == [50, 10]
    assert "1 array: weights" in capsys.readouterr().err


def test_emnist_is_turned_upright(tmp_path):
    for kind, array in (("images", PIXELS.transpose(0, 2, 1)), ("labels", LABELS)):
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        for split in ("train", "test"):
            name = f"emnist-letters-{split}-{kind}-idx{array.ndim}-ubyte"
            (tmp_path / name).write_bytes(head + array.astype(np.uint8).tobytes())
    np.testing.assert_array_equal(load_data(tmp_path).train.images[:, 0], PIXELS)


@pytest.mark.parametrize(
    ("header", "order", "message"),
    [
        ([f"{c}{n}" for n in range(64) for c in "rgb"], (0, 2, 3, 1), None),
        ([f"{c}{n}" for n in range(64) for c in "bgr"], (0, 2, 3, 1), "colour channels"),
        ([f"{c}{n}" for c in "rgb" for n in range(64)], (0, 1, 2, 3), "colour channels"),
        ([f"pixel{n}" for n in range(192)], (0, 1, 2, 3), "colour channels"),
        (sorted(f"pixel{n}" for n in range(192)), (0, 2, 3, 1), None),
    ],
)
def test_the_order_of_a_tables_pixels(header, order, message, tmp_path):
    ramp = 25 * np.arange(8)[:, None] + np.arange(8)
    images = np.array([[ramp + n, ramp // 2, 200 - ramp] for n in range(8)], np.uint8)
    places = [int(name[5:]) if "pixel" in name else at for at, name in enumerate(header)]
    cells = images.transpose(order).reshape(8, -1)[:, places]
    rows = [",".join(map(str, [n % 2, *row])) for n, row in enumerate(cells)]
    (path := tmp_path / "a.csv").write_text("\n".join([",".join(["label", *header]), *rows]))
    if message:
        with pytest.raises(AnasynError, match=message):
            load_data(path)
    else:
        assert (load_data(path).train.images[0].numpy() == images).all((1, 2, 3)).any()


def test_all_pixels_in_one_cell(tmp_path):
    (tmp_path / "a.csv").write_text("label,pixels\n0,1 2 3 4\n1,4 3 2 1")
    with pytest.raises(AnasynError, match="in one cell"):
        load_data(tmp_path / "a.csv")


def write_parquet(path, labels, cells=None):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    about = json.dumps({"info": {"features": {"label": {"names": ["ant", "bee"]}}}})
    cells = cells or [{"bytes": png(number)} for number in range(len(labels))]
    path.parent.mkdir(exist_ok=True)
    table = pyarrow.table({"image": cells, "label": labels}, metadata={"huggingface": about})
    parquet.write_table(table, path, compression="zstd")


def test_unlabelled_rows_and_unknown_shards_are_left_out_and_named(tmp_path, capsys):
    shards = {"train": [0, 1] * 3, "validation": [0, 1], "test": [-1] * 4}
    for name, labels in (shards | {"gaussian_noise": [0], "train_blurred": [1]}).items():
        write_parquet(tmp_path / f"{name}-00000-of-00001.parquet", labels)
    assert [len(split) for split in load_data(tmp_path)[:2]] == [6, 2]
    errors = capsys.readouterr().err
    assert all(said in errors for said in ("4 unlabelled rows", "gaussian_noise", "train_blurred"))


def test_several_configurations_are_refused(tmp_path):
    for name in ("cropped", "full"):
        write_parquet(tmp_path / name / "train-00000.parquet", [0, 1])
    with pytest.raises(AnasynError, match=r"data sets in cropped, full. Name one"):
        load_data(tmp_path)


def test_a_small_parquet_file_that_expands_past_the_limit(tmp_path, monkeypatch):
    write_parquet(tmp_path / "a.parquet", [0, 1] * 500, [bytes(10_000)] * 1000)
    monkeypatch.setattr(anasyn.data.images, "MAX_BYTES", 1_000_000)
    with pytest.raises(AnasynError, match="unpacks to more than the limit"):
        load_data(tmp_path / "a.parquet")


def test_a_datasets_classes_name_its_labels_only_where_they_still_can():
    first, second = Pairs(PIXELS, LABELS, ["bar", "dot"]), Pairs(PIXELS, LABELS, ["dot", "bar"])
    assert counts(load_data(Subset(ConcatDataset([first, first]), range(4)))) == {
        "bar": 2,
        "dot": 2,
    }
    with pytest.raises(AnasynError, match="different `classes`"):
        load_data(ConcatDataset([first, second]))
    first.targets, first.target_transform = LABELS.tolist(), int
    assert counts(load_data(first)) == {"bar": 30, "dot": 30}
    first.labels = 1 - LABELS
    with pytest.raises(AnasynError, match="target_transform"):
        load_data(first)
