"""Peak memory of a whole process that classifies 100,000 float32 images."""

import resource
import sys

import cyclopts
import numpy as np

import anasyn
from benchmarks.common import print_machine


def main(model: str = "mnist-eabs") -> None:
    print_machine()
    images = np.tile((anasyn.load_data("mnist").test.images / 255).numpy(), (10, 1, 1, 1))
    labels = anasyn.load(model).classify(images, progress=True).labels
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{len(labels):,} images ({images.nbytes / 1e9:.2f} GB): peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
