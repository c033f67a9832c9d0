import functools
import gzip
import hashlib
import http.server
import shutil
import tarfile
import threading
import time

import numpy as np
import pytest
import scipy.io
import torch

import anasyn
from anasyn import AnasynError, load_data
from anasyn.data import images, named
from anasyn.data.splits import Split

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 5, 7), dtype=np.uint8)
LABELS = (np.arange(40) % 2).astype(np.uint8)


def write_idx(folder, name="{}-{}-idx{}-ubyte.gz"):
    folder.mkdir(exist_ok=True)
    for part, rows in (("train", slice(30)), ("t10k", slice(30, None))):
        for kind, array in (("images", IMAGES[rows]), ("labels", LABELS[rows])):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content += array.tobytes()
            path = folder / name.format(part, kind, array.ndim)
            path.write_bytes(gzip.compress(content) if name.lower().endswith("gz") else content)


def assert_is_the_set(data):
    np.testing.assert_array_equal(data.train.images[:, 0], IMAGES[:30])
    np.testing.assert_array_equal(data.test.images[:, 0], IMAGES[30:])
    np.testing.assert_array_equal(data.test.labels, LABELS[30:])
    assert not data.held_out


@pytest.mark.parametrize(
    "name", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "emnist-{}-{}-IDX{}-UBYTE.GZ"]
)
def test_idx_folders(name, tmp_path):
    write_idx(tmp_path, name)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"a Mac's resource fork")
    assert_is_the_set(load_data(tmp_path))


@pytest.mark.parametrize("name", ["{}-{}-idx{}-ubyte.gz", "{}-{}-idx{}-ubyte"])
@pytest.mark.parametrize("kept", [6, -20])
def test_a_truncated_idx_file_is_named(name, kept, tmp_path):
    write_idx(tmp_path, name)
    path = tmp_path / name.format("train", "images", 3)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AnasynError, match=r"train-images.*truncated"):
        load_data(tmp_path)


def test_an_idx_folder_that_is_incomplete_or_mixed(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(AnasynError, match="no labels file"):
        load_data(tmp_path)
    write_idx(tmp_path, "other-{}-{}-idx{}-ubyte")
    with pytest.raises(AnasynError, match="more than one set"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
    ],
)
def test_npz(keys, tmp_path):
    arrays = (IMAGES[:30], LABELS[:30], IMAGES[30:], LABELS[30:, None])
    np.savez(tmp_path / "set.npz", **dict(zip(keys.split(), arrays, strict=True)))
    assert_is_the_set(load_data(tmp_path / "set.npz"))


def test_npz_with_names_and_no_test_split(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, labels=LABELS, class_names=["even", "odd"])
    data = load_data(tmp_path / "set.npz")
    assert data.held_out
    assert sorted(data.test.labels) == ["even"] * 5 + ["odd"] * 5
    assert data.test.digest() == load_data(tmp_path / "set.npz").test.digest()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, "has the arrays pictures"),
        ({"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES}, "both x_test and y_test"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "unreadable"),
        ({"x": IMAGES / 1, "y": LABELS}, "Divide by 255"),
        ({"x": IMAGES, "y": LABELS + 1, "class_names": ["a", "b"]}, "from 0 to 1"),
    ],
)
def test_bad_npz(arrays, message, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(AnasynError, match=rf"set\.npz.*{message}"):
        load_data(tmp_path / "set.npz")


def test_copies_of_an_image_stay_on_one_side():
    data = Split.of(np.tile(IMAGES, (3, 1, 1)), np.tile(LABELS, 3))
    kept, held = data.hold_out(0.25, seed=3)
    assert len(held) == 30
    assert torch.cat([kept, held]).sort().values.equal(torch.arange(120))
    assert set((kept % 40).tolist()).isdisjoint((held % 40).tolist())


def test_digits_holds_out_a_quarter():
    data = load_data("digits")
    assert (len(data.train), len(data.test), str(data.test.shape)) == (1347, 450, "8x8 grey")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small set from loopback in place of MNIST's host."""
    served = tmp_path / "served"
    write_idx(served)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        sums = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in served.iterdir()}
        assert sums.keys() == named.DOWNLOADS["mnist"][1].keys()
        for name in ("mnist", "fashion-mnist"):
            monkeypatch.setitem(
                named.DOWNLOADS, name, (f"http://127.0.0.1:{httpd.server_port}/", sums)
            )
        monkeypatch.setenv("ANASYN_DATA", str(tmp_path / "cache"))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between tries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        httpd.shutdown()


def test_mnist_is_downloaded_once(server, tmp_path):
    assert_is_the_set(load_data("mnist"))
    for path in server.iterdir():
        path.unlink()
    assert_is_the_set(load_data("mnist"))
    assert len(list((tmp_path / "cache" / "mnist").iterdir())) == 4


def test_a_download_that_fails_once_is_tried_again(server, monkeypatch):
    path = server / "train-images-idx3-ubyte.gz"
    content = path.read_bytes()
    path.write_bytes(content[:50])
    monkeypatch.setattr(time, "sleep", lambda seconds: path.write_bytes(content))
    assert_is_the_set(load_data("mnist"))


def test_fashion_mnist_has_its_class_names(server):
    assert load_data("fashion-mnist").test.labels[:2].tolist() == ["T-shirt/top", "Trouser"]


def cached(name, folder, monkeypatch):
    """Make the files in `folder` pass for the downloads of `name`."""
    sums = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.iterdir()}
    assert sums.keys() == named.DOWNLOADS[name][1].keys()
    monkeypatch.setitem(named.DOWNLOADS, name, ("unused:", sums))
    monkeypatch.setenv("ANASYN_DATA", str(folder.parent))


def test_svhn_by_name_by_folder_and_by_file(tmp_path, monkeypatch):
    colour = np.random.default_rng(0).integers(0, 256, (12, 5, 7, 3), dtype=np.uint8)
    (folder := tmp_path / "svhn").mkdir()
    for split, rows in {"train": slice(8), "test": slice(8, None)}.items():
        arrays = {"X": colour[rows].transpose(1, 2, 3, 0), "y": np.tile([[10], [3]], (6, 1))[rows]}
        scipy.io.savemat(folder / f"{split}_32x32.mat", arrays)
    cached("svhn", folder, monkeypatch)
    for data in (load_data("svhn"), load_data(folder)):
        np.testing.assert_array_equal(data.test.images.permute(0, 2, 3, 1), colour[8:])
        assert data.train.labels.tolist() == [0, 3] * 4
    assert load_data(folder / "train_32x32.mat").held_out


def test_cifar10(tmp_path, monkeypatch):
    records = np.random.default_rng(0).integers(0, 2, (6, 3073), dtype=np.uint8)
    files = {"data_batch_2.bin": records[2:4], "data_batch_1.bin": records[:2]}
    files |= {"test_batch.bin": records[4:], "batches.meta.txt": b"ship\ntruck\n\n"}
    (tmp_path / "cifar10").mkdir()
    with tarfile.open(tmp_path / "cifar10" / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
            archive.add(tmp_path / name, f"cifar-10-batches-bin/{name}")
    cached("cifar10", tmp_path / "cifar10", monkeypatch)
    train, test, _ = load_data("cifar10")
    np.testing.assert_array_equal(train.images.flatten(1), records[:4, 1:])
    assert test.labels.tolist() == [["ship", "truck"][label] for label in records[4:, 0]]


def test_an_archive_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    write_idx(tmp_path / "idx")
    np.savez_compressed(tmp_path / "set.npz", x=IMAGES, y=LABELS)
    shutil.copy(tmp_path / "set.npz", tmp_path / "set.zip")
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    for name in ("idx", "set.npz", "set.zip"):
        with pytest.raises(AnasynError, match="unpacks to"):
            load_data(tmp_path / name)


@pytest.mark.parametrize("groups", [np.arange(40) % 8, np.arange(40) // 5])
def test_a_group_stays_on_one_side_whether_or_not_it_spans_classes(groups):
    kept, held = Split.of(IMAGES, LABELS, groups=groups).hold_out(0.25, seed=0)
    assert len(held) == 10
    assert set(groups[kept]).isdisjoint(groups[held])


def test_a_torch_dataset():
    dataset = torch.utils.data.TensorDataset(torch.tensor(IMAGES[:, None]), torch.tensor(LABELS))
    dataset.classes = ["even", "odd"]
    assert sorted(load_data(dataset).test.labels) == ["even"] * 5 + ["odd"] * 5
    model = anasyn.fit(dataset, method=anasyn.Atlas(updates=0))
    assert model.classes.tolist() == ["even", "odd"]
    some = torch.utils.data.Subset(dataset, range(4))
    assert anasyn.evaluate(model, some).labels.tolist() == ["even", "odd"] * 2
    with pytest.raises(AnasynError, match="a label for each image"):
        anasyn.fit(IMAGES)


def test_a_bad_download_is_refused_and_not_kept(server, tmp_path):
    path = server / "train-images-idx3-ubyte.gz"
    path.write_bytes(b"tampered")
    with pytest.raises(AnasynError, match="checksum is wrong"):
        load_data("mnist")
    assert not (tmp_path / "cache" / "mnist" / path.name).exists()
    path.unlink()
    with pytest.raises(AnasynError, match=r"Cannot download.*ANASYN_DATA"):
        load_data("mnist")
