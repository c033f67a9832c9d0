"""Peak memory of a whole process that classifies 100,000 float32 images."""

import cyclopts
import numpy as np

import anasyn
from benchmarks.common import peak_memory, print_machine


def main(model: str = "mnist-eabs") -> None:
    print_machine()
    images = np.tile((anasyn.load_data("mnist").test.images / 255).numpy(), (10, 1, 1, 1))
    labels = anasyn.load(model).with_search(shortlist="all").classify(images, progress=True).labels
    peak = peak_memory()
    print(f"{len(labels):,} images ({images.nbytes / 1e9:.2f} GB): peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
