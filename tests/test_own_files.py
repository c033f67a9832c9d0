"""Folders, CSVs and parquet files as people save them, from loading to a prediction."""

import io
import json
import shutil
import unicodedata

import numpy as np
import pytest
from conftest import shapes, trained
from PIL import Image

import anasyn
from anasyn import AnasynError, load_data

CLASSES = {"bar": "a bar", "dot": "café", "frame": "猫", "post": "007"}
FLOATS, SHAPES = shapes(4, height=8, width=8)
PIXELS, LABELS = (255 * FLOATS[:, 0]).astype(np.uint8), [CLASSES[name] for name in SHAPES]
FILES = [f"{label}/{number:02}.png" for number, label in enumerate(LABELS)]


def write(folder, rows=range(16), name=lambda number: FILES[number]):
    for number in rows:
        (folder / name(number)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).save(folder / name(number))
    return folder


def contents(*splits):
    return sorted(
        (y, x.numpy().tobytes()) for s in splits for x, y in zip(s.images, s.labels, strict=True)
    )


def expected(rows=range(16)):
    return sorted((LABELS[number], PIXELS[number].tobytes()) for number in rows)


def test_class_folders_with_all_their_litter(tmp_path):
    endings = [".PNG", ".bmp", ".TIF", ".ppm"]
    folder = write(
        tmp_path / "set",
        name=lambda n: unicodedata.normalize("NFD", FILES[n][:-4] + endings[n // 4]),
    )
    for litter in (".DS_Store", "007/Thumbs.db", "007/._00.png", "007/notes.txt", "README.md"):
        (folder / litter).write_bytes(b"litter")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    for train, test, held_out in (load_data(folder), load_data(archive)):
        assert held_out
        assert contents(train, test) == expected()
        assert sorted(test.labels) == sorted(CLASSES.values())


@pytest.mark.parametrize(
    "parts",
    [{"train": 0, "test": 12}, {"Training": 0, "val": 12}, {"train": 0, "valid": 8, "TEST": 12}],
)
def test_split_folders(parts, tmp_path):
    for (name, start), end in zip(parts.items(), [*list(parts.values())[1:], 16], strict=True):
        write(tmp_path / name, range(start, end))
    train, test, held_out = load_data(tmp_path)
    assert (contents(train), contents(test)) == (expected(range(12)), expected(range(12, 16)))
    assert not held_out


def test_a_class_may_be_called_train(tmp_path):
    write(
        tmp_path, name=lambda number: f"{['train', 'test', 'bus', 'car'][number % 4]}/{number}.png"
    )
    assert sorted(load_data(tmp_path).test.labels) == ["bus", "car", "test", "train"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("007/cut.jpg", r"cut\.jpg cannot be read"),
        ("007/phone.HEIC", r"phone\.HEIC cannot be read"),
        ("stray.png", r"stray\.png has no class"),
        ("empty/.DS_Store", "empty has no images"),
    ],
)
def test_no_picture_is_skipped_in_silence(name, message, tmp_path):
    (write(tmp_path) / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"\xff\xd8")
    with pytest.raises(AnasynError, match=message):
        load_data(tmp_path)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "{0},{1}"),
        ("\ufeffFile Name;Class\r", "{0};{1}\r"),
        ("My labels, 2026,,\n,,\nLABEL\tnote\tpath", '"{1}"\tx\t{0}\n\t\t'),
        ("sep=;\n;filename ; label;", ";{2} ; {1};"),
    ],
)
def test_a_csv_of_files_as_spreadsheets_save_it(header, row, tmp_path):
    write(tmp_path / "images")
    rows = [row.format(f, y, f.replace("/", "\\")) for f, y in zip(FILES, LABELS, strict=True)]
    (tmp_path / "labels.CSV").write_bytes("\n".join([header, *rows]).encode())
    for source in (tmp_path, tmp_path / "labels.CSV"):
        assert contents(*load_data(source)[:2]) == expected()


def test_a_csv_with_splits_or_groups(tmp_path):
    rows = [
        f"{f},{y},{n // 4},{'Test' if n > 11 else 'train'}"
        for n, (f, y) in enumerate(zip(FILES, LABELS, strict=True))
    ]
    (write(tmp_path) / "a.csv").write_text("\n".join(["file,label,x,split", *rows]), "utf-8")
    assert contents(load_data(tmp_path / "a.csv").test) == expected(range(12, 16))
    (tmp_path / "a.csv").write_text("\n".join(["file,label,group,x", *rows]), "utf-8")
    train, test, _ = load_data(tmp_path / "a.csv")
    assert len(set(test.groups)) == 1
    assert set(train.groups).isdisjoint(test.groups)


@pytest.mark.parametrize("cell", [str, lambda value: f"{value / 255:.6f}".replace(".", ",")])
def test_a_csv_of_pixels(cell, tmp_path):
    lines = [";".join(["", *(f"p{n}" for n in range(64)), "Label"])]
    lines += [";".join([str(n), *map(cell, x.flat), f"{n % 4}.0"]) for n, x in enumerate(PIXELS)]
    (tmp_path / "train.csv").write_text("\n".join(lines[:13]))
    (tmp_path / "test.csv").write_text("\n".join(lines[:1] + lines[13:]))
    test = load_data(tmp_path).test
    np.testing.assert_allclose(
        test.images[:, 0] * (1 if cell is str else 255), PIXELS[12:], atol=0.01
    )
    assert test.labels.tolist() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"007/03.png,a", "needs a header"),
        (b"file,label\n\n007/03.png,", "line 3 has no label"),
        (b"file,label\nnone.png,a", r"line 2: none\.png does not exist"),
        (b"file,label\n007/03.png,Cat\n007/07.png,cat", "'Cat' and 'cat'"),
        (b"file,label\n007/03.png,cat, black", "more cells than the header"),
        (b"file,label\n007/03.png,caf\xe9", "Save it as CSV UTF-8"),
        (b"label,a,b,c,d,e\n1,0,0,0,0,0", "5 columns of pixels"),
        (b"label,a,b,c,d\n1,0,,0,0", "line 2 has a pixel that is not a number"),
    ],
)
def test_a_bad_csv_is_refused_with_its_cause(text, message, tmp_path):
    (write(tmp_path) / "a.csv").write_bytes(text)
    with pytest.raises(AnasynError, match=rf"a\.csv: .*{message}"):
        load_data(tmp_path / "a.csv")


def test_hugging_face_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = []
    for image in PIXELS:
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {"label": {"names": LABELS[:4], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"img": cells, "label": np.arange(16) % 4}, metadata=metadata)
    (tmp_path / "data").mkdir()
    for name, start, count in [("train-00000", 0, 8), ("train-00001", 8, 4), ("test-00000", 12, 4)]:
        parquet.write_table(table.slice(start, count), tmp_path / "data" / f"{name}.parquet")
    train, test, _ = load_data(tmp_path)
    assert (contents(train), contents(test)) == (expected(range(12)), expected(range(12, 16)))


def test_evaluate_scores_only_what_training_did_not_see(run, tmp_path):
    folder, model = write(tmp_path / "set", range(12)), tmp_path / "model"
    assert (
        "4 images are held out"
        in run("train", folder, "--size", "6x7", "--updates", 0, "--out", model)[2]
    )
    assert anasyn.load(model).shape == (1, 6, 7)

    def scored(data):
        return json.loads(run("evaluate", model, data, "--json")[1])["images"]

    assert scored(folder) == 4
    shutil.copytree(folder / "007", folder / "007" / "copies")
    assert scored(write(folder, range(12, 16))) == 4 + 4 + 1
    assert scored(write(tmp_path / "one class", [15])) == 1


@pytest.mark.parametrize("counts", [(5, 5), (5, 5, 5, 5), (3, 150)])
def test_tiny_and_lopsided_sets(counts):
    images, labels = shapes(max(counts), classes=len(counts))
    kept = np.arange(len(labels)) // len(counts) < np.tile(counts, max(counts))
    model = anasyn.fit(images[kept], labels[kept], progress=False)
    images, labels = shapes(10, classes=len(counts), seed=1)
    result = model.classify(images)
    assert (result.labels == labels).mean() >= 0.95
    assert result.rejected.mean() <= 0.2


@pytest.mark.parametrize("name", ["eabs", "atlas"])
def test_a_large_negative_is_rejected_until_it_is_inverted(name, run, tmp_path):
    trained(name).save(tmp_path / "model")
    (folder := tmp_path / "pictures").mkdir()
    negative = Image.fromarray((255 - 255 * shapes(1, seed=1)[0][1, 0]).astype(np.uint8))
    negative.resize((500, 400), Image.Resampling.NEAREST).convert("RGB").save(folder / "a.JPG")
    _, out, err = run("predict", tmp_path / "model", folder, "--json")
    (record,) = json.loads(out)
    assert record["rejected"] and record["looks_inverted"] and record["confidence"] < 0.3
    assert "Try --invert" in err
    assert ("model's pixels (8x10 grey" in err) == (name == "atlas")
    (record,) = json.loads(run("predict", tmp_path / "model", folder, "--json", "--invert")[1])
    assert (record["label"], record["rejected"]) == ("dot", False)
