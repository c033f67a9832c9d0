"""One image file or PIL image becomes an array, as a viewer would show it."""

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from anasyn.errors import AnasynError

Picture = str | os.PathLike[str] | Image.Image


def name_of(picture: Picture) -> str:
    return "A PIL image" if isinstance(picture, Image.Image) else os.fspath(picture)


def read_picture(picture: Picture) -> NDArray[np.float32]:
    """(1 or 3, height, width) in [0, 1]."""
    try:
        opened = nullcontext(picture) if isinstance(picture, Image.Image) else Image.open(picture)
        with opened as image:
            pixels = _pixels(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise AnasynError(f"{name_of(picture)} does not exist.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise AnasynError(f"{name_of(picture)} cannot be read as an image ({error}).") from error
    if not (pixels.min() >= 0 and pixels.max() <= 1):
        raise AnasynError(
            f"{name_of(picture)} has NaN or pixels out of range. Save it with 8 or 16 bits."
        )
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _pixels(image: Image.Image) -> NDArray[Any]:
    # Pillow's `convert` clips 16-bit and float images, and drops transparency.
    if image.mode[0] in "IF":
        return np.array(image, np.float32) / (1 if image.mode == "F" else 65535)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image.convert(mode), np.float32) / 255
    layers = np.asarray(image.convert(mode + "A"), np.float32) / 255
    ink, opacity = layers[..., :-1], layers[..., -1:]
    dark_ink = (ink.mean(-1, keepdims=True) * opacity).sum() < opacity.sum() / 2
    return np.asarray((ink * opacity + dark_ink * (1 - opacity)).clip(0, 1))  # paper that shows it
