"""Rows of a table become square images, unless their pixels seem to stand in another order."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anasyn.errors import AnasynError

NUMBER = r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?"
SMOOTHER = 0.5
"""Real pictures are over twice as rough when their planes are read as neighbouring channels."""


def as_numbers(line: int, cells: list[str], names: list[str]) -> NDArray[np.float32]:
    try:
        return np.array([cell.replace(",", ".") for cell in cells], dtype=np.float32)
    except ValueError:
        if any(re.fullmatch(r"\[?([\d.]+,? +){3,}[\d.]+\]?", cell) for cell in cells):
            raise AnasynError(
                f"line {line} has many pixels in one cell. Give each a column of its own."
            ) from None
        odd = (n for n, cell in zip(names, cells, strict=True) if not re.fullmatch(NUMBER, cell))
        raise AnasynError(
            f"line {line} has a pixel that is not a number, in the column {next(odd, '')!r}. "
            "Remove that column or, if it lists image files, name it with --file-column."
        ) from None


def as_images(rows: NDArray[np.float32], names: list[str]) -> NDArray[Any]:
    """NHWC: grey, or with each pixel's red, green and blue together; from 0 to 1 or to 255."""
    count = rows.shape[1]
    channels = next((c for c in (1, 3) if math.isqrt(count // c) ** 2 * c == count), 0)
    if not channels or count < 4:
        raise AnasynError(
            f"its {count} columns of pixels do not make a square image. Remove other columns, "
            "or if it lists image files, name that column with --file-column."
        )
    side = math.isqrt(count // channels)
    numbers = [int(found[0]) for name in names if len(found := re.findall(r"\d+", name)) == 1]
    if len(set(numbers)) == count:  # sorted as text, pixel10 would stand before pixel2
        rows, names = rows[:, np.argsort(numbers)], [names[at] for at in np.argsort(numbers)]
    images = rows.reshape(-1, side, side, channels)
    if channels == 3 and (_names_other_order(names) or _smoother_as_planes(images)):
        raise AnasynError(
            "its colour channels seem to stand in another order than each pixel's red, green and "
            "blue together. Reorder the columns, or save the images as an npz file."
        )
    whole = 1 < images.max() <= 255 and images.min() >= 0 and not (images % 1).any()
    return images.astype(np.uint8) if whole else images


def _names_other_order(names: list[str]) -> bool:
    letters = [re.sub(r"[^a-z]|pixel|px", "", name.lower()) for name in names]
    if len(set(letters)) != 3:
        return False
    initials = [name[:1] for name in letters[:3]]
    interleaved = letters == letters[:3] * (len(names) // 3)
    return not interleaved or (set(initials) == set("rgb") and initials != list("rgb"))


def _smoother_as_planes(images: NDArray[np.float32]) -> bool:
    some, side = images[:1000], images.shape[1]
    planes = some.reshape(-1, 3, side, side)
    roughness = [np.square(np.diff(some, axis=1)).sum(), np.square(np.diff(planes, axis=2)).sum()]
    return bool(roughness[1] < SMOOTHER * roughness[0])
