"""The main job, from a folder of pictures to a report. Nothing is downloaded.

The digits are those of Alpaydin and Kaynak (1998), and the strangers are pieces of a photograph by
danielbuechele (CC BY 2.0). scikit-learn ships both.
"""

import contextlib
import shlex
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from anasyn.cli.app import main

STEPS = {
    "Train on a folder for each class.": "train pictures --out model.safetensors",
    "Test on the held-out pictures: accuracy, an attack, the proofs and a report.": (
        "evaluate model.safetensors pictures --attack l2:0.5 --out report"
    ),
    "Classify three new digits, and two pictures that are none.": "predict model.safetensors new",
    "Draw why.": "explain model.safetensors new --out why.png",
}
NEW_DIGITS = 3


def write_pictures() -> None:
    def save(pixels: np.ndarray, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)

    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        is_new = number >= len(digits.images) - NEW_DIGITS
        name = f"new/a-{label}-{number}.png" if is_new else f"pictures/{label}/{number}.png"
        save(image * 255 / 16, Path(name))
    photograph = load_sample_image("china.jpg")
    save(photograph[100:300, 80:280], Path("new/pagoda.png"))
    save(photograph[220:420, 400:600], Path("new/trees.png"))


def demonstrate(folder: Path) -> None:
    with contextlib.chdir(folder):
        write_pictures()
        for purpose, command in STEPS.items():
            print(f"\n# {purpose}\n$ anasyn {command}", flush=True)
            main(shlex.split(command))
    print(f"\nOpen {folder / 'report' / 'report.html'} and {folder / 'why.png'}.")


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    demonstrate(Path(tempfile.mkdtemp(prefix="demo-", dir="runs")))
