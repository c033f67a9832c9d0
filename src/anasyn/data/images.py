"""Arrays, tensors, paths and PIL images become NCHW tensors, or an error that says why not."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anasyn.data.pictures import Decoded, Encoded, Picture, measure, name_of, read_picture
from anasyn.errors import AnasynError
from anasyn.progress import track

Images = Tensor | NDArray[Any] | Picture | Sequence[Picture | Tensor | NDArray[Any]]
"""uint8, or floats in [0, 1], as NHW, NHWC or NCHW, grey or RGB; or paths or PIL images."""

Size = int | tuple[int, int]
"""The longer side, or (height, width)."""

CHANNELS = (1, 3)
DEFAULT_SIZE = 32
MAX_KEPT = 64
MAX_SIDE = 128
MAX_BYTES = 4_000_000_000
"""Of an archive or a table once unpacked, and of a set's pictures once decoded."""
GREY_SPREAD = 2
"""Lossy formats leave a grey pixel's channels up to this far apart, in 255ths."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        """The number of values in one image."""
        return self.channels * self.height * self.width

    def resized(self, size: Size | None) -> "Shape":
        if size is None:
            return self
        sides = (size,) if isinstance(size, int) else size
        if not all(1 <= side <= MAX_SIDE for side in sides):
            raise AnasynError(f"size must be from 1 to {MAX_SIDE} pixels a side, not {size}.")
        if len(sides) == 2:
            return Shape(self.channels, *sides)
        scale = sides[0] / max(self.height, self.width)
        return Shape(self.channels, *(max(1, round(scale * side)) for side in self[1:]))

    def __str__(self) -> str:
        return f"{self.height}x{self.width} {'grey' if self.channels == 1 else 'colour'}"


class Selection:
    """Some of a tensor's images, without a copy of them."""

    def __init__(self, images: Tensor, rows: Tensor) -> None:
        self.images, self.rows = images, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor | slice) -> Tensor:
        return self.images[self.rows[chosen].to(self.images.device)]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.images.shape[1:]

    def to(self, device: torch.device) -> "Selection":
        return Selection(self.images.to(device), self.rows)


def check_bytes(count: int, subject: str = "it unpacks to") -> None:
    if count > MAX_BYTES:
        raise AnasynError(f"{subject} more than the limit of {MAX_BYTES / 1e9:g} GB.")


def to_unit(images: Tensor) -> Tensor:
    """float32 in [0, 1]."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def as_tensor(images: Images, shape: Shape | None = None) -> Tensor:
    """Checked NCHW images, of `shape` if one is given. Pictures are resized, and arrays never.

    Arrays are not copied, and keep uint8.
    """
    if (pictures := as_pictures(images)) is not None:
        return read_all(pictures, shape or choose_shape(pictures))
    from_torch = isinstance(images[0] if isinstance(images, Sequence) else images, Tensor)
    return _check_values(_to_nchw(_from_array(images), shape, from_torch=from_torch))


def in_batches(images: Images, shape: Shape, size: int) -> tuple[int, Iterator[Tensor]]:
    """The number of batches, at least one, and the batches in float32. Files are read as needed."""
    pictures = as_pictures(images)
    source = as_tensor(images, shape) if pictures is None else pictures
    starts = range(0, max(1, len(source)), size)
    parts = (source[start : start + size] for start in starts)
    return len(starts), (
        to_unit(part if isinstance(part, Tensor) else read_all(part, shape)) for part in parts
    )


def file_names(images: Any) -> NDArray[Any] | None:
    """Of pictures that are all files."""
    pictures = as_pictures(images)
    if not pictures or any(isinstance(picture, Image.Image) for picture in pictures):
        return None
    return np.array([name_of(picture) for picture in pictures], dtype=object)


def as_pictures(images: Any) -> list[Picture] | None:
    kinds = (str, os.PathLike, Image.Image, Encoded)
    if isinstance(images, kinds):
        return [images]
    listed = isinstance(images, Sequence) or (
        isinstance(images, np.ndarray) and images.dtype.kind in "OU"
    )
    return list(images) if listed and all(isinstance(item, kinds) for item in images) else None


def read_all(pictures: Sequence[Picture], shape: Shape, *, progress: bool = False) -> Tensor:
    """uint8, unless some picture is deeper."""
    check_bytes(len(pictures) * shape.pixels, f"As {shape} images, {len(pictures):,} pictures take")
    each = track(pictures, "Reading pictures", show=progress)
    return stacked(pictures, (read_picture(picture, *shape) for picture in each), shape)


def stacked(pictures: Sequence[Picture], decoded: Iterable[Decoded], shape: Shape) -> Tensor:
    """These pictures, from what `read_picture` gave for each."""
    images = np.empty((len(pictures), *shape), np.uint8)
    brightest, deep_picture = 0.0, None
    for number, (picture, (pixels, deep_peak)) in enumerate(zip(pictures, decoded, strict=True)):
        if deep_peak and deep_peak > brightest:
            brightest, deep_picture = deep_peak, picture
        if pixels.dtype != images.dtype:
            pixels, images = (to_unit(torch.from_numpy(some)).numpy() for some in (pixels, images))
        images[number] = pixels
    if deep_picture is not None and brightest < 1 / 16:
        raise AnasynError(
            f"{name_of(deep_picture)} has 16 bits, but no such picture here uses more than 12, so "
            "white could be at any level. Stretch them to all 16 bits, or save them with 8."
        )
    return torch.from_numpy(images)


def stored_shape(images: Any) -> Shape | None:
    """The one size that these pictures have, in colour if any is. None for arrays."""
    if not (pictures := as_pictures(images)):
        return None
    shapes = {Shape(*measure(picture)) for picture in pictures}
    if len({shape[1:] for shape in shapes}) > 1:
        raise AnasynError(
            f"These pictures differ in size ({min(shapes)} and {max(shapes)}), and only you know "
            "the size that the module takes. Resize them, as load_data(size=) does."
        )
    return max(shapes)


def choose_shape(
    pictures: Sequence[Picture], size: Size | None = None, grey: bool | None = None
) -> Shape:
    """Small pictures of one size keep it. Others get the default size, in their usual proportions.

    Pictures are grey if they look it, however they were saved.
    """
    if not pictures:
        raise AnasynError("There are no images.")
    measures = np.array([measure(picture) for picture in pictures])
    height, width = np.quantile(measures[:, 1:], 0.5, axis=0, method="higher").tolist()
    alike = (measures[:, 1:] == (height, width)).mean() >= 0.9
    if size is None and max(height, width) > (MAX_KEPT if alike else DEFAULT_SIZE):
        size = DEFAULT_SIZE
    shape = Shape(3, height, width).resized(size)
    if grey is None:
        coloured = itertools.compress(pictures, measures[:, 0] == 3)
        spreads = (np.ptp(read_picture(picture, *shape)[0], axis=0).max() for picture in coloured)
        grey = all(spread <= GREY_SPREAD for spread in spreads)
    return shape._replace(channels=1) if grey else shape


def _from_array(images: Any) -> Tensor:
    if isinstance(images, Tensor):
        return images.detach()
    try:
        if isinstance(images, Sequence) and isinstance(images[0], Tensor):
            return torch.stack(list(images)).detach()
        array = np.asarray(images)
        # torch takes neither negative strides nor read-only or big-endian memory.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise AnasynError(
            "Images must be one numeric array with all images the same size, "
            "or a list of paths or PIL images. model.prepare(frames) brings arrays to one size."
        ) from error


def _to_nchw(images: Tensor, shape: Shape | None, *, from_torch: bool) -> Tensor:
    """Where both would fit, a torch tensor has its channels first, and a NumPy array is refused."""
    given = tuple(images.shape)
    readings = []
    if images.ndim == 3:
        readings = [images[:, None]]
    elif images.ndim == 4:
        readings = [r for r in (images, images.permute(0, 3, 1, 2)) if r.shape[1] in CHANNELS]
    fitting = [reading for reading in readings if shape in (None, Shape(*reading.shape[1:]))]
    if shape and not fitting and given in (shape[1:], shape, (*shape[1:], shape.channels)):
        raise AnasynError(f"An array of shape {given} is one image. Pass image[None].")
    if shape and not fitting and images.ndim == 3 and 3 in (given[0], given[2]):
        raise AnasynError(
            f"The model takes {shape} images, and an array of shape {given} looks like one colour "
            "image of another size. Resize it with model.prepare(image)."
        )
    if not readings or 0 in given[1:]:
        raise AnasynError(
            f"Images must be NHW, NHWC or NCHW with 1 or 3 channels, not of shape {given}."
        )
    if not fitting:
        found = Shape(*readings[0].shape[1:])
        raise AnasynError(
            f"The model takes {shape} images, but these are {found}. Resize them with "
            "model.prepare(images)."
        )
    if (len(fitting) > 1 and not from_torch) or (
        shape is None and images.ndim == 3 and given[2] in CHANNELS
    ):
        raise AnasynError(
            f"An array of shape {given} could have its channels first or last. "
            "Pass a list of PIL images, or pad the images to at least 4 pixels a side."
        )
    return fitting[0]


def _check_values(images: Tensor) -> Tensor:
    if images.dtype in (torch.uint8, torch.bool) or len(images) == 0:
        return images
    if not images.is_floating_point():
        kind = str(images.dtype).removeprefix("torch.")
        raise AnasynError(
            f"Pixels of type {kind} have no known range. Convert them to uint8 (0 to 255), "
            "or to floats in [0, 1]."
        )
    low, high = images.amin().item(), images.amax().item()
    if np.isnan(low):
        first = int(images.isnan().flatten(1).any(1).nonzero()[0])
        raise AnasynError(f"Image {first} contains NaN. Remove or repair it.")
    if low < 0 or high > 1:
        cure = "Rescale them; if they are normalised, undo that, and let the module normalise"
        if low > -0.01 and high < 1.01:
            cure = "Clip them"
        elif low >= 0 and 2 < high <= 255:
            cure = "Divide by 255"
        raise AnasynError(
            f"Float pixels must lie in [0, 1], but these span [{low:.8g}, {high:.8g}]. {cure}."
        )
    return images
