"""How often distinct images are taken for copies, how often true copies are found, and the cost."""

import io

import cyclopts
import numpy as np
import torch
from PIL import Image, ImageOps

from anasyn.data.copies import fingerprints, has_copy_in, link_copies
from anasyn.data.images import as_tensor
from anasyn.data.splits import Split
from benchmarks.common import load_data, peak_memory, seconds
from benchmarks.tables import Table, percent


def as_jpeg(picture: Image.Image) -> Image.Image:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return Image.open(buffer)


CHANGES = {
    "JPEG": as_jpeg,
    "twice the size": lambda picture: ImageOps.scale(picture, 2),
    "three quarters": lambda picture: ImageOps.scale(picture, 0.75),
    "inverted": ImageOps.invert,
}


def main(*names: str, copied: int = 1000, most: int = 100_000) -> None:
    """Each change is made at the model's size, where JPEG and shrinking do the most harm."""
    sets = {
        name: torch.cat([split.images for split in load_data(name)[:2]])
        for name in names or ("mnist", "omniglot", "hands", "steel")
    }
    alike = [images for images in sets.values() if images.shape[1:] == (1, 28, 28)]
    taken = seconds(lambda: link_copies(torch.cat(alike)[:most]))
    Table("copies-cost", "images", "seconds", "peak memory (GB)").add(
        min(most, sum(map(len, alike))), taken, peak_memory() / 1e9,
        sample="MNIST and Omniglot together", budget="no training",
    )  # fmt: skip
    columns = (f"found: {change}" for change in CHANGES)
    table = Table("copies", "data", "images", "taken for copies", *columns)
    for name, images in sets.items():
        data, known = Split(images, np.zeros(len(images))), fingerprints(images)
        units = data.units(link_copies(images))
        some = images[:: max(1, len(images) // copied)].permute(0, 2, 3, 1).squeeze(3).numpy()
        found = (
            has_copy_in(as_tensor([change(Image.fromarray(x)) for x in some], data.shape), known)
            for change in CHANGES.values()
        )
        table.add(
            name, len(images), percent((np.bincount(units)[units] > 1).mean(), digits=2),
            *(percent(hits.mean()) for hits in found),
            sample=f"about {copied:,} copies of each kind", budget="no training",
        )  # fmt: skip


if __name__ == "__main__":
    cyclopts.run(main)
