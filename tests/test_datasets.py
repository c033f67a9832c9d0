import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
import torch

from anasyn import AnasynError, load_data
from anasyn.data import datasets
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
        assert sums.keys() == datasets.MNIST_SHA256.keys()
        monkeypatch.setattr(datasets, "MNIST_SHA256", sums)
        monkeypatch.setattr(datasets, "MNIST_URL", f"http://127.0.0.1:{httpd.server_port}/")
        monkeypatch.setenv("ANASYN_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        httpd.shutdown()


def test_mnist_is_downloaded_once(server, tmp_path):
    assert_is_the_set(load_data("mnist"))
    for path in server.iterdir():
        path.unlink()
    assert_is_the_set(load_data("mnist"))
    assert len(list((tmp_path / "cache" / "mnist").iterdir())) == 4


def test_a_bad_download_is_refused_and_not_kept(server, tmp_path):
    path = server / "train-images-idx3-ubyte.gz"
    path.write_bytes(b"tampered")
    with pytest.raises(AnasynError, match="checksum is wrong"):
        load_data("mnist")
    assert not (tmp_path / "cache" / "mnist" / path.name).exists()
    path.unlink()
    with pytest.raises(AnasynError, match=r"Cannot download.*ANASYN_DATA"):
        load_data("mnist")
