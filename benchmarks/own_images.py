"""What a user with their own files meets: a small folder, rejection, large photos, many files."""

import json
import tempfile
from pathlib import Path
from statistics import median

import cyclopts
import numpy as np
from PIL import Image

import anasyn
from anasyn.api.loading import SHIPPED
from benchmarks.common import AS_SHIPPED, PRINT_PEAK, accuracy, evaluate, load_data, process
from benchmarks.tables import Table, percent

app = cyclopts.App()


@app.command
def small(each: int = 50, seeds: int = 3, updates: int | None = None) -> None:
    """The default `anasyn train` on folders of random MNIST training images."""
    train, test, _ = load_data("mnist")
    table = Table("small-folders", "sample", "seconds", "accuracy")
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            order = np.random.default_rng(seed).permutation(len(train))
            for digit in range(10):
                Path(folder, "data", str(digit)).mkdir(parents=True)
                for row in order[train.labels[order] == digit][:each]:
                    picture = Image.fromarray(train.images[row, 0].numpy())
                    picture.save(Path(folder, "data", str(digit), f"{row}.png"))
            model = Path(folder, "model")
            flags = "--out", model, *["--updates", updates] * (updates is not None)
            taken, *_ = process("-m", "anasyn", "train", Path(folder, "data"), *flags)
            result = evaluate(anasyn.load(model), test)
        settings = "the defaults" if updates is None else f"{updates} updates"
        sample, spent = f"{len(test):,} test images", f"{settings}, on {each} images a class"
        table.add(seed, taken, accuracy(result), sample=sample, budget=spent)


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
train = benchmarks.common.load_data("mnist").train
count = int(sys.argv[2])
images, labels = train.images[:count], train.labels[:count]
started = time.perf_counter()
fixed = {"lens": "subspace"} if sys.argv[1] == "atlas" else {}
config = anasyn.configs.config_type(sys.argv[1])(updates=int(sys.argv[3]), **fixed)
model = anasyn.fit(images, labels, config, progress=False)
trained = time.perf_counter()
model.predict(images)
print(json.dumps([trained - started, time.perf_counter() - trained]))
"""


@app.command
def growth(*methods: str, images: int = 6000, updates: int = 100) -> None:
    """Training and prediction on some MNIST images, and on ten times as many.

    Both get as many updates, and hold all the images: what grows is the work beside those.
    """
    columns = "training (s)", "predicting (s)", "peak memory (MB)"
    table = Table("growth", "method", "images", *columns, keys=2)
    for method in methods or ("atlas", "eabs"):
        for count in (images, 10 * images):
            _, peak, output = process("-c", GROWTH, method, count, updates)
            about = {"sample": "one run", "budget": f"{updates} updates"}
            table.add(f"`{method}`", count, *json.loads(output), peak, **about)


if __name__ == "__main__":
    app()
