"""One image file or PIL image becomes an array, as a viewer would show it, at a given size."""

import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from anasyn.errors import AnasynError
from anasyn.guard import reads

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
MAX_PIXELS = 80_000_000
MAX_FILE_SIDE = 65_535
"""JPEG's own limit. Pillow's memory grows with each side too, however few the pixels."""
STRIP_PIXELS = 250_000
RESAMPLING = Image.Resampling.BILINEAR
"""When it shrinks, Pillow widens this filter, so every pixel counts."""
PREPARATION = {"fit": "stretch", "resample": RESAMPLING.name}
"""How a picture is brought to a model's shape, as its file records it."""

_T = Image.Transpose
_TURNS = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}
"""By EXIF orientation. From 5 on, the sides change places."""


@dataclass(frozen=True)
class Encoded:
    """An image file's bytes, from inside another file."""

    name: str
    content: bytes


Picture = str | os.PathLike[str] | Image.Image | Encoded
Decoded = tuple[NDArray[Any], float | None]
"""A picture's pixels and, if it has 16 bits, its brightest level, from 0 to 1."""


def name_of(picture: Picture) -> str:
    if isinstance(picture, Encoded):
        return picture.name
    return "A PIL image" if isinstance(picture, Image.Image) else os.fspath(picture)


def measure(picture: Picture) -> tuple[int, int, int]:
    """Channels as stored (1 or 3), height and width."""
    with _opened(picture) as image:
        width, height = image.size[::-1] if _orientation(image) >= 5 else image.size
        return (1 if Image.getmodebase(image.mode) == "L" else 3), height, width


def read_picture(picture: Picture, channels: int, height: int, width: int) -> Decoded:
    """Stretched to (channels, height, width): uint8, or float32 in [0, 1] for deeper greys."""
    with _opened(picture) as image:
        white, sixteen_bits = _white_level(image, picture), _has_sixteen_bits(image)
        image.load()  # Pillow turns a TIFF as it loads, and then drops the tag
        # Pillow's `convert` clips 16-bit and float images, and drops transparency.
        deep, mode = image.mode[0] in "IF", "L" if channels == 1 else "RGB"
        mode = "F" if deep else mode + "A" * image.has_transparency_data
        pixels = np.atleast_3d(np.array(_resized(image, mode, height, width)))
        peak = np.atleast_3d(np.asarray(image))[..., :3].max() / white if sixteen_bits else None
        zero_is_white = _tiff_tags(image).get(ExifTags.Base.PhotometricInterpretation) == 0
    if deep:
        pixels = np.repeat(pixels / white, channels, axis=2)
        if not (pixels.min() >= 0 and pixels.max() <= 1 + 1e-6):
            raise AnasynError(
                f"{name_of(picture)} has NaN or pixels out of range. Save it with 8 or 16 bits."
            )
        pixels = (1 - pixels if zero_is_white else pixels).clip(0, 1)
    return (_on_paper(pixels) if mode.endswith("A") else pixels).transpose(2, 0, 1), peak


def _white_level(image: Image.Image, picture: Picture) -> int:
    """The stored value of the brightest grey."""
    if image.mode == "I" and image.format not in ("PPM", "PNG"):
        raise AnasynError(
            f"{name_of(picture)} has signed or 32-bit pixels, which have no known range. "
            "Save it with 8 or 16 bits, unsigned."
        )
    if image.mode[0] == "I":
        return int(2 ** _tiff_tags(image).get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    return 1 if image.mode == "F" else 255


def _has_sixteen_bits(image: Image.Image) -> bool:
    """Pillow reads 16-bit colour as 8-bit, and only its decoder's raw mode tells."""
    return image.mode[0] == "I" or bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))


def _tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name = name_of(picture)
    limits = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_FILE_SIDE:,} pixels a side"
    try:
        with ExitStack() as stack:
            image = picture if isinstance(picture, Image.Image) else _open(picture, stack)
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_FILE_SIDE:
                raise Image.DecompressionBombError
            # A phone's JPEG (MPO) keeps previews and depth maps as further frames.
            moving = image is not picture and getattr(image, "is_animated", False)
            if moving and image.format != "MPO":
                raise AnasynError(f"{name} has several pages or frames. Save each as a file.")
            yield image
    except AnasynError:
        raise
    except FileNotFoundError:
        raise AnasynError(f"{name} does not exist.") from None
    except Image.DecompressionBombError:
        raise AnasynError(f"{name} is past the limit of {limits}. Shrink it.") from None
    except UnidentifiedImageError:
        raise AnasynError(
            f"{name} cannot be read as an image: it is damaged, or is not {', '.join(FORMATS)}."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise AnasynError(f"{name} cannot be read as an image ({error}).") from error


def _open(picture: str | os.PathLike[str] | Encoded, stack: ExitStack) -> Image.Image:
    # Given a path, Pillow maps the file into memory, and then scrambles a TIFF that it must turn.
    file: IO[bytes]
    if isinstance(picture, Encoded):
        file = io.BytesIO(picture.content)
    else:
        file = stack.enter_context(reads(Path(picture)).open("rb"))
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=FORMATS)


def _orientation(image: Image.Image) -> int:
    """Pillow gives a TIFF's size and pixels already turned."""
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in _TURNS and image.format != "TIFF" else 1


def _resized(image: Image.Image, mode: str, height: int, width: int) -> Image.Image:
    """Turn, convert and resize, a strip at a time, so that a large photo is never copied whole.

    It resizes across and then down. Left to itself, Pillow chooses the order, which alters the
    rounding.
    """
    orientation = _orientation(image)
    if (orientation, image.mode, image.size) == (1, mode, (width, height)):
        return image
    across, down = image.size[::-1] if orientation >= 5 else image.size
    narrow, step = Image.new(mode, (width, down)), max(1, STRIP_PIXELS // across)
    for top in range(0, down, step):
        bottom = min(top + step, down)
        start, end = (down - bottom, down - top) if orientation in (3, 4, 7, 8) else (top, bottom)
        strip = image.crop((start, 0, end, across) if orientation >= 5 else (0, start, across, end))
        if orientation in _TURNS:
            strip = strip.transpose(_TURNS[orientation])
        if mode == "LA":  # Pillow applies a palette's or a key's transparency only for RGBA
            strip = strip.convert("RGBA")
        narrow.paste(strip.convert(mode).resize((width, bottom - top), RESAMPLING), (0, top))
    return narrow.resize((width, height), RESAMPLING)


def _on_paper(layers: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lay the ink on the paper that shows it: white under dark ink, and black under light."""
    ink, opacity = layers[..., :-1], layers[..., -1:] / 255
    dark_ink = (ink.mean(-1, keepdims=True) * opacity).sum() < 255 * opacity.sum() / 2
    return np.asarray((ink * opacity + 255 * dark_ink * (1 - opacity)).round(), np.uint8)
