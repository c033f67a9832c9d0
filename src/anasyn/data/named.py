"""Data sets that are known by name. Each is downloaded once, and checked against its checksum."""

import os
import tarfile
from pathlib import Path

import numpy as np

from anasyn import processes
from anasyn.data.arrays import read_idx_folder, read_mat
from anasyn.data.sources import Parts, Reading
from anasyn.data.splits import Split
from anasyn.errors import AnasynError

RETRIES = 2
TIMEOUT_SECONDS = 30
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
        },
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
        },
    ),
    "svhn": (
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "md5:e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "md5:eb5a983be6a315427106f1b164d9cef3",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        # The binary edition, because the Python one would have to be unpickled.
        {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}
NAMES = ("digits", *DOWNLOADS)

GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read_named(name: str, reading: Reading) -> Parts:
    parts = _read_digits() if name == "digits" else _read_download(name, reading)
    reading.layout = "a named set"
    if Path(name).exists():
        reading.notes.append(f"{name} is the named set. For your own of that name, write ./{name}")
    return parts


def is_published(files: set[Path]) -> bool:
    """True if these are the very files of a named set, wherever they lie."""
    import pooch

    return any(
        {file.name for file in files} == checksums.keys()
        and all(pooch.hashes.hash_matches(file, checksums[file.name]) for file in files)
        for _, checksums in DOWNLOADS.values()
    )


def _read_digits() -> Parts:
    from sklearn.datasets import load_digits  # a second's import, which others need not pay

    digits = load_digits()
    return [(None, Split.of((digits.images / 16).astype(np.float32), digits.target))]


def _read_download(name: str, reading: Reading) -> Parts:
    with processes.one_per_machine_first():
        folder = _download(name)
    if name == "svhn":
        files = {split: folder / f"{split}_32x32.mat" for split in ("train", "test")}
        return [(split, read_mat(file, reading)[0][1]) for split, file in files.items()]
    if name == "cifar10":
        return _read_cifar(folder / "cifar-10-binary.tar.gz", reading)
    parts = read_idx_folder(folder, reading)
    if name == "fashion-mnist":
        return [(s, Split.of(p.images, np.array(GARMENTS)[p.labels])) for s, p in parts]
    return parts


def _download(name: str) -> Path:
    import pooch

    folder = Path(os.environ.get("ANASYN_DATA") or pooch.os_cache("anasyn")).expanduser() / name
    url, checksums = DOWNLOADS[name]
    store = pooch.Pooch(folder, url, registry=checksums, retry_if_failed=RETRIES)
    for file in checksums:
        try:
            store.fetch(file, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise AnasynError(
                f"Cannot download {url}{file} ({cause}). Put a copy in {folder}, "
                f"or set ANASYN_DATA to a folder that has {name}/ in it."
            ) from error
    return folder


def _read_cifar(path: Path, reading: Reading) -> Parts:
    """Each record is a label byte, and then three planes of 32 by 32 bytes."""
    with reading.opening(path, tarfile.TarError), tarfile.open(path) as archive:
        files = {
            Path(member.name).name: file.read()
            for member in archive
            if (file := archive.extractfile(member))
        }
    names = np.array(files["batches.meta.txt"].decode().split())

    def split(prefix: str) -> Split:
        content = b"".join(files[name] for name in sorted(files) if name.startswith(prefix))
        records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        return Split.of(records[:, 1:].reshape(-1, 3, 32, 32), names[records[:, 0]])

    return [("train", split("data_batch")), ("test", split("test_batch"))]
