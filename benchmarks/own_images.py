"""What a user with their own files meets: a small folder, rejection, large photos, many files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cyclopts
import numpy as np
from PIL import Image

import anasyn
from anasyn.api.loading import SHIPPED
from benchmarks.common import evaluate, load_data, percent, print_machine, print_row

app = cyclopts.App()


def process(*arguments: object) -> tuple[float, float, bytes]:
    """Seconds, peak memory in MB (on Linux), and output of Python with these arguments."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


@app.command
def small(each: int = 50, seeds: int = 3) -> None:
    """The default `anasyn train` on folders of random MNIST training images."""
    print_machine()
    train, test, _ = load_data("mnist")
    print_row("sample", "seconds", "accuracy on the test set (%)", header=True)
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            order = np.random.default_rng(seed).permutation(len(train))
            for digit in range(10):
                Path(folder, "data", str(digit)).mkdir(parents=True)
                for row in order[train.labels[order] == digit][:each]:
                    picture = Image.fromarray(train.images[row, 0].numpy())
                    picture.save(Path(folder, "data", str(digit), f"{row}.png"))
            model = Path(folder, "model")
            taken, *_ = process("-m", "anasyn", "train", Path(folder, "data"), "--out", model)
            result = evaluate(anasyn.load(model), test)
        print_row(seed, f"{taken:.0f}", percent(result.accuracy, result.interval))


@app.command
def rejection(*models: str, fashion: str = "fashion-mnist", others: int = 2000) -> None:
    """On the MNIST test set, and on `others` images of each other kind."""
    print_machine()
    test = load_data("mnist").test
    strangers = {
        "Fashion-MNIST": load_data(fashion).test.images[:others],
        "noise": np.random.default_rng(0).random((others, 28, 28)),
        "inverted digits": 255 - test.images[:others],
    }
    columns = (f"{name} rejected (%)" for name in strangers)
    print_row("model", "digits kept (%)", *columns, "calibration error (%)", header=True)
    for name in models or SHIPPED:
        model = anasyn.load(name)
        summary = evaluate(model, test).summary()
        shares = [model.classify(images).rejected.mean() for images in strangers.values()]
        cells = (1 - summary["rejected"], *shares, summary["calibration_error"])
        print_row(name, *(f"{100 * share:.1f}" for share in cells))


@app.command
def files(count: int = 100_000) -> None:
    """Peak memory with one 12-megapixel photo and with many files, and the time of `--help`."""
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        photo, digit = Path(folder, "photo.jpg"), Path(folder, "digit.png")
        draw = "from PIL import Image; import sys; Image.effect_noise((4000, 3000), 60)"
        process("-c", draw + ".convert('RGB').save(sys.argv[1])", photo)
        Image.linear_gradient("L").resize((28, 28)).save(digit)
        read = "import sys; from PIL import Image; from anasyn.data.pictures import read_picture; "
        # A child's own high-water mark: the one that wait4 reports starts at its parent's.
        peak = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        works = "0", "Image.open(sys.argv[1]).load()", "read_picture(sys.argv[1], 3, 32, 32)"
        nothing, *used = (int(process("-c", read + work + peak, photo)[2]) for work in works)
        decoding, preparing = ((some - nothing) / 1024 for some in used)
        print(f"12 megapixels: decoding {decoding:.0f} MB, preparing {preparing:.0f} MB")
        for total in (count // 10, count):
            Path(folder, str(total)).mkdir()
            for number in range(total):
                Path(folder, str(total), f"{number}.png").write_bytes(digit.read_bytes())
            command = "-m", "anasyn", "predict", "mnist-atlas", Path(folder, str(total))
            taken, memory, _ = process(*command, "--out", Path(folder, "out.csv"))
            print(f"{total:,} files: {taken:.0f} s, {memory:.0f} MB")
    print(f"--help: {median(process('-m', 'anasyn', '--help')[0] for _ in range(7)):.2f} s")


GROWTH = """
import json, sys, time, anasyn.configs
train = anasyn.load_data("mnist").train
count = int(sys.argv[2])
images, labels = train.images[:count], train.labels[:count]
started = time.perf_counter()
config = anasyn.configs.config_type(sys.argv[1])(updates=100)
model = anasyn.fit(images, labels, config, progress=False)
trained = time.perf_counter()
model.predict(images)
print(json.dumps([trained - started, time.perf_counter() - trained]))
"""


@app.command
def growth(*methods: str, images: int = 6000) -> None:
    """Training and prediction on some MNIST images, and on ten times as many.

    Both get 100 updates and hold all the images, so what grows is the work and memory beside those.
    """
    print_machine()
    print_row("method", "images", "training (s)", "predicting (s)", "peak memory (MB)", header=True)
    for method in methods or ("atlas", "eabs"):
        for count in (images, 10 * images):
            _, peak, output = process("-c", GROWTH, method, count)
            print_row(
                method, f"{count:,}", *(f"{t:.3g}" for t in json.loads(output)), f"{peak:.0f}"
            )


if __name__ == "__main__":
    app()
