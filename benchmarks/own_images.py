"""What a user with their own files meets: rejection, large photos, many files and images."""

import json
import tempfile
from pathlib import Path
from statistics import median

import cyclopts
import numpy as np
from PIL import Image

import anasyn
from anasyn.api.loading import SHIPPED
from benchmarks.common import (
    AS_SHIPPED,
    PRINT_PEAK,
    evaluate,
    images_per_second,
    load_data,
    process,
)
from benchmarks.tables import Table, percent

app = cyclopts.App()


@app.command
def rejection(*models: str, fashion: str = "fashion-mnist", others: int = 2000) -> None:
    """On the MNIST test set, and on `others` images of each other kind."""
    test = load_data("mnist").test
    strangers = {
        "Fashion-MNIST": load_data(fashion).test.images[:others],
        "noise": np.random.default_rng(0).random((others, 28, 28)),
        "inverted digits": 255 - test.images[:others],
    }
    columns = (f"rejected: {name}" for name in strangers)
    table = Table("rejection", "model", "digits kept", *columns, "calibration error")
    for name in models or SHIPPED:
        model = anasyn.load(name)
        summary = evaluate(model, test).summary()
        shares = [model.classify(images).rejected.mean() for images in strangers.values()]
        cells = (1 - summary["rejected"], *shares, summary["calibration_error"])
        sample = f"{len(test):,} test images, and {others:,} of each other kind"
        table.add(f"`{name}`", *map(percent, cells), sample=sample, budget=AS_SHIPPED)


PREDICT = f"from anasyn.cli.app import main; main(); {PRINT_PEAK}"


@app.command
def files(count: int = 100_000) -> None:
    """Peak memory with one 12-megapixel photo and with many files, and the time of `--help`."""
    table = Table("files", "task", "seconds", "peak memory (MB)")
    about = {"sample": "one run", "budget": AS_SHIPPED}
    with tempfile.TemporaryDirectory() as folder:
        photo, digits = Path(folder, "photo.jpg"), load_data("mnist").test.images[:, 0].numpy()
        draw = "from PIL import Image; import sys; Image.effect_noise((4000, 3000), 60)"
        process("-c", draw + ".convert('RGB').save(sys.argv[1])", photo)
        read = "import sys; from PIL import Image; from anasyn.data.pictures import read_picture; "
        works = "0", "Image.open(sys.argv[1]).load()", "read_picture(sys.argv[1], 3, 32, 32)"
        nothing, *used = (
            int(process("-c", f"{read}{work}; {PRINT_PEAK}", photo)[2]) for work in works
        )
        for task, some in zip(("decoding", "preparing"), used, strict=True):
            table.add(f"{task} a 12-megapixel JPEG", None, (some - nothing) / 1024, **about)
        for total in (count // 10, count):
            Path(folder, str(total)).mkdir()
            for number in range(total):
                digit = Image.fromarray(digits[number % len(digits)])
                digit.save(Path(folder, str(total), f"{number}.png"))
            arguments = "mnist-atlas", Path(folder, str(total)), "--out", Path(folder, "out.csv")
            taken, _, peak = process("-c", PREDICT, "predict", *arguments)
            table.add(f"`predict mnist-atlas` on {total:,} PNGs", taken, int(peak) / 1024, **about)
    taken = median(process("-m", "anasyn", "--help")[0] for _ in range(3))
    table.add("`anasyn --help`", taken, None, **about)


GROWTH = """
import json, sys, time, anasyn.configs, benchmarks.common
method, count, updates = json.loads(sys.argv[1])
train = benchmarks.common.load_data("mnist").train
images, labels = train.images[:count], train.labels[:count]
started = time.perf_counter()
model = anasyn.fit(images, labels, anasyn.configs.config_type(method)(updates=updates))
print(json.dumps([time.perf_counter() - started, benchmarks.common.budget(model)]))
"""


@app.command
def growth(*methods: str, images: int = 6000, updates: int | None = None) -> None:
    """Training on some MNIST images, and on ten times as many."""
    table = Table("growth", "method", "images", "training (s)", "peak memory (MB)", keys=2)
    for method in methods or ("atlas", "eabs"):
        for count in (images, 10 * images):
            _, peak, output = process("-c", GROWTH, json.dumps([method, count, updates]))
            taken, spent = json.loads(output)
            table.add(f"`{method}`", count, taken, peak, sample="one run", budget=spent)


@app.command
def many(*models: str, images: int = 6000) -> None:
    """`predict` on some MNIST images, and on ten times as many."""
    train, counts = load_data("mnist").train, (images, 10 * images)
    table = Table("many", "model", *(f"seconds for {count:,}" for count in counts), "times as long")
    for name in models or SHIPPED:
        model = anasyn.load(name)
        few, more = (count / images_per_second(model, train.images[:count]) for count in counts)
        table.add(f"`{name}`", few, more, more / few, sample="training images", budget=AS_SHIPPED)


if __name__ == "__main__":
    app()
