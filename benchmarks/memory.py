"""Peak memory of a whole process that classifies 100,000 float32 images."""

import cyclopts
import numpy as np

import anasyn
from benchmarks.common import AS_SHIPPED, load_data, peak_memory
from benchmarks.tables import Table


def main(model: str = "mnist-eabs") -> None:
    images = np.tile((load_data("mnist").test.images / 255).numpy(), (10, 1, 1, 1))
    anasyn.load(model).with_search(shortlist="all").classify(images, progress=True)
    table = Table("memory", "model", "the images (GB)", "peak memory (GB)")
    sample = f"{len(images):,} float images, with all classes searched"
    table.add(
        f"`{model}`", images.nbytes / 1e9, peak_memory() / 1e9, sample=sample, budget=AS_SHIPPED
    )


if __name__ == "__main__":
    cyclopts.run(main)
