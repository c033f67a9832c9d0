"""One image file or PIL image becomes an array, as a viewer would show it, at a given size."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from anasyn.errors import AnasynError

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
MOST_PIXELS = 80_000_000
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


def name_of(picture: Picture) -> str:
    if isinstance(picture, Encoded):
        return picture.name
    return "A PIL image" if isinstance(picture, Image.Image) else os.fspath(picture)


def measure(picture: Picture) -> tuple[int, int, int]:
    """Channels as stored (1 or 3), height and width."""
    with _opened(picture) as image:
        width, height = image.size[::-1] if _orientation(image) >= 5 else image.size
        return (1 if Image.getmodebase(image.mode) == "L" else 3), height, width


def read_picture(picture: Picture, channels: int, height: int, width: int) -> NDArray[Any]:
    """(channels, height, width), stretched to fit: uint8, or float32 in [0, 1] if it is deeper."""
    with _opened(picture) as image:
        image.load()  # Pillow turns a TIFF as it loads, and then drops the tag
        # Pillow's `convert` clips 16-bit and float images, and drops transparency.
        deep, mode = image.mode[0] in "IF", "L" if channels == 1 else "RGB"
        mode = "F" if deep else mode + "A" * image.has_transparency_data
        pixels = np.atleast_3d(np.array(_resized(image, mode, height, width)))
        if deep:
            pixels = np.repeat(pixels / (1 if image.mode == "F" else 65535), channels, axis=2)
    if deep and not (pixels.min() >= 0 and pixels.max() <= 1 + 1e-6):
        raise AnasynError(
            f"{name_of(picture)} has NaN or pixels out of range. Save it with 8 or 16 bits."
        )
    if deep:
        pixels = pixels.clip(0, 1)
    return (_on_paper(pixels) if mode.endswith("A") else pixels).transpose(2, 0, 1)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name = name_of(picture)
    too_large = f"{name} is past the limit of {MOST_PIXELS // 10**6} megapixels. Shrink it."
    try:
        with ExitStack() as stack:
            image = picture if isinstance(picture, Image.Image) else _open(picture, stack)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise AnasynError(f"{name} does not exist.") from None
    except Image.DecompressionBombError:
        raise AnasynError(too_large) from None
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
        file = stack.enter_context(Path(picture).open("rb"))  # noqa: SIM115
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=FORMATS)


def _orientation(image: Image.Image) -> int:
    """Pillow gives a TIFF's size and pixels already turned."""
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in _TURNS and image.format != "TIFF" else 1


def _resized(image: Image.Image, mode: str, height: int, width: int) -> Image.Image:
    """Turn, convert and resize, a strip at a time, so that a large photo is never copied whole.

    Pillow resizes across and then down, so narrowing the strips first changes nothing.
    """
    orientation = _orientation(image)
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
