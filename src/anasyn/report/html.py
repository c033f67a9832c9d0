"""HTML pages that hold their own pictures, and run no script. Templates escape every name."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from anasyn.data.images import Shape
from anasyn.report.explanations import KEY, difference_picture
from anasyn.report.figures import encoded, listed, shortened

MAX_SIDE = 64
"""Larger images are shrunk for a page, which shows them at this size."""
PICTURE_BYTES = 4_000_000
"""Of all the small pictures on a page, before compression. The page then stays under 10 MB."""


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"picture": _picture, "figure": _figure}
    environment.filters |= {"listed": listed, "shortened": shortened}
    environment.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format}
    environment.globals |= {"difference": difference_picture, "key": KEY}
    return environment.get_template(template).render(values).encode("utf-8", "backslashreplace")


def affordable(shape: Shape, pictures: int, share: float = 1.0) -> int:
    """How many sets of so many pictures fit in this share of a page. They may all be in colour."""
    pixels = min(shape.height, MAX_SIDE) * min(shape.width, MAX_SIDE)
    return max(1, int(share * PICTURE_BYTES / (pictures * (3 * pixels + 100))))


def _picture(image: NDArray[Any]) -> str:
    buffer, pixels = io.BytesIO(), (255 * image.clip(0, 1)).round().astype(np.uint8)
    picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    picture.save(buffer, "PNG")
    return _address(buffer.getvalue())


def _figure(figure: Figure) -> str:
    return _address(encoded(figure))


def _address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
