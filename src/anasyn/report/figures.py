"""What all pictures share. They are drawn on bare figures, and leave pyplot's state alone."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from anasyn.errors import AnasynError
from anasyn.files import write_atomically
from anasyn.progress import printable

FORMATS = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
WIDE_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")
"""Where installed, they supply the scripts that matplotlib's own font lacks."""


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise AnasynError(
            f"A picture's name must end in {', '.join(FORMATS)}, and {path} does not."
        )


def encoded(figure: Figure, ending: str = ".png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending[1:].lower(), dpi=110)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    check_format(path)
    write_atomically(path, encoded(figure, path.suffix))


def show(axes: Axes, image: NDArray[Any], title: str = "") -> None:
    """An image (channels, height, width) in [0, 1], under a title that may hold users' names."""
    pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.set_title(legible(title), fontsize=8, pad=3, **plain_text())


def plain_text() -> dict[str, Any]:
    """Text options under which `$` starts no formula."""
    return {"parse_math": False, "fontfamily": list(_fonts())}


def legible(text: str) -> str:
    """With each character that no font has spelled out, so that two names never look alike."""
    glyphs = _fonts().values()
    return "".join(
        c if c == "\n" or any(ord(c) in some for some in glyphs) else ascii(c)[1:-1] for c in text
    )


def shortened(value: object, width: int) -> str:
    """Cut in the middle: long names often differ only at their ends."""
    text = printable(value)
    return text if len(text) <= width else f"{text[: (width - 1) // 2]}…{text[-(width // 2) :]}"


def listed(names: Sequence[object], width: int) -> str:
    """As many names as fit in `width` characters, and a count of the rest."""
    if len(names) == 1:
        return shortened(names[0], width)
    texts = [shortened(name, width - 5) for name in names]
    separator = " " if all(len(text) == 1 for text in texts) else ", "
    for count in range(min(len(texts), width), 0, -1):
        text = separator.join(texts[:count]) + f" +{len(texts) - count}" * (count < len(texts))
        if len(text) <= width:
            break
    return text


@functools.cache
def _fonts() -> dict[str, dict[int, Any]]:
    installed = set(font_manager.get_font_names())
    names = ["DejaVu Sans", *(name for name in WIDE_FONTS if name in installed)]
    return {n: font_manager.get_font(font_manager.findfont(n)).get_charmap() for n in names}
