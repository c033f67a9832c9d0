"""The time and memory in which the command line refuses input past each stated limit."""

import gzip
import struct
import tempfile
import zipfile
from pathlib import Path

import cyclopts
import pyarrow
import pyarrow.parquet
from PIL import Image

from anasyn.api.loading import SHIPPED
from anasyn.files import read_tensors, write_tensors
from benchmarks.common import process
from benchmarks.tables import Table


def main(only: str = "") -> None:
    table = Table("limits", "input", "seconds", "peak memory (MB)")
    with tempfile.TemporaryDirectory() as name:
        for case, command in _cases(Path(name)).items():
            if only in case:
                taken, memory, _ = process("-m", "anasyn", *command, status=2)
                table.add(
                    case, taken, memory, sample="one run, start-up included", budget="no training"
                )


def _cases(folder: Path) -> dict[str, list[object]]:
    (folder / "huge.ppm").write_bytes(b"P6 10000 10000 255 ")
    Image.new("1", (20_000_000, 1)).save(folder / "thin.png")
    blobs = pyarrow.DictionaryArray.from_arrays([0] * 6000, [bytes(1_000_000)])
    content = pyarrow.table({"image": blobs, "label": [0, 1] * 3000})
    pyarrow.parquet.write_table(
        content, folder / "a.parquet", compression="zstd", store_schema=False,
        dictionary_pagesize_limit=2_000_000, write_statistics=False,
    )  # fmt: skip
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a/0.png", b"")
        archive.infolist()[0].file_size = 5_000_000_000
    (folder / "idx").mkdir()
    for kind in ("images-idx3", "labels-idx1"):
        head = struct.pack(">4I", 0x803, 10**7, 28, 28)
        (folder / "idx" / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(head))
    cases: dict[str, list[object]] = {
        "a picture of 100 megapixels": ["predict", "mnist-atlas", folder / "huge.ppm"],
        "a picture 20,000,000 pixels wide": ["predict", "mnist-atlas", folder / "thin.png"],
        "a parquet file that expands to 6 GB": ["train", folder / "a.parquet"],
        "a zip file of 5 GB": ["train", folder / "a.zip"],
        "idx files of 8 GB": ["train", folder / "idx"],
    }
    for model, setting in (
        ("atlas", "charts"),
        ("eabs", "width"),
        ("eabs", "bank"),
        ("eabs", "steps"),
    ):
        header, weights = read_tensors(SHIPPED[f"mnist-{model}"], "model")
        header["config"][setting] = 10**7
        write_tensors(folder / setting, "model", header, weights)
        cases[f"a model edited to {setting}=10,000,000"] = [
            "predict",
            folder / setting,
            folder / "huge.ppm",
        ]
    return cases


if __name__ == "__main__":
    cyclopts.run(main)
