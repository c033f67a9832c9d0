"""Arrays, tensors, paths and PIL images become NCHW tensors, or an error that says why not."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anasyn.data.pictures import Picture, name_of, read_picture
from anasyn.errors import AnasynError

Images = Tensor | NDArray[Any] | Picture | Sequence[Picture | Tensor | NDArray[Any]]
"""uint8, or floats in [0, 1], as NHW, NHWC or NCHW; or paths or PIL images."""

CHANNELS = (1, 3)


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        """The number of values in one image."""
        return self.channels * self.height * self.width

    def __str__(self) -> str:
        return f"{self.height}x{self.width} {'grey' if self.channels == 1 else 'colour'}"


def to_unit(images: Tensor) -> Tensor:
    """float32 in [0, 1]."""
    return images.float() / 255 if images.dtype == torch.uint8 else images.float()


def as_tensor(images: Images, shape: Shape | None = None) -> Tensor:
    """Checked NCHW images, of `shape` if one is given. Arrays are not copied, and keep uint8."""
    if (pictures := _pictures(images)) is not None:
        return _read_all(pictures, shape)
    return _check_values(_to_nchw(_from_array(images), shape))


def in_batches(images: Images, shape: Shape, size: int) -> tuple[int, Iterator[Tensor]]:
    """The number of batches, at least one, and the batches in float32. Files are read as needed."""
    pictures = _pictures(images)
    source = as_tensor(images, shape) if pictures is None else pictures
    starts = range(0, max(1, len(source)), size)
    parts = (source[start : start + size] for start in starts)
    return len(starts), (
        to_unit(part) if isinstance(part, Tensor) else _read_all(part, shape) for part in parts
    )


def _pictures(images: Any) -> list[Picture] | None:
    kinds = (str, os.PathLike, Image.Image)
    if isinstance(images, kinds):
        return [images]
    listed = isinstance(images, Sequence) or (
        isinstance(images, np.ndarray) and images.dtype.kind in "OU"
    )
    return list(images) if listed and all(isinstance(item, kinds) for item in images) else None


def _read_all(pictures: Sequence[Picture], shape: Shape | None) -> Tensor:
    if not pictures:
        if shape is None:
            raise AnasynError("There are no images.")
        return torch.empty(0, *shape)
    arrays = [read_picture(picture) for picture in pictures]
    shape = shape or Shape(max(len(array) for array in arrays), *arrays[0].shape[1:])
    images = torch.empty(len(arrays), *shape)
    for image, array, picture in zip(images, arrays, pictures, strict=True):
        if array.shape[1:] != shape[1:]:
            raise AnasynError(
                f"{name_of(picture)} is {array.shape[1]}x{array.shape[2]}, but "
                f"{shape.height}x{shape.width} (height x width) is needed. Resize it."
            )
        image[:] = torch.from_numpy(_grey(array) if len(array) > shape.channels else array)
    return images


def _grey(colour: NDArray[np.float32]) -> NDArray[np.float32]:
    """ITU-R 601 luma, written so that a grey pixel keeps its exact value."""
    red, green, blue = colour
    return np.asarray(green + 0.299 * (red - green) + 0.114 * (blue - green))


def _from_array(images: Any) -> Tensor:
    if isinstance(images, Tensor):
        return images.detach()
    try:
        array = np.asarray(images)
        # torch takes neither negative strides nor read-only or big-endian memory.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise AnasynError(
            "Images must be one numeric array with all images the same size, "
            "or a list of paths or PIL images."
        ) from error


def _to_nchw(images: Tensor, shape: Shape | None) -> Tensor:
    given = tuple(images.shape)
    readings = []
    if images.ndim == 3:
        readings = [images[:, None]]
    elif images.ndim == 4:
        readings = [r for r in (images, images.permute(0, 3, 1, 2)) if r.shape[1] in CHANNELS]
    fitting = [reading for reading in readings if shape in (None, Shape(*reading.shape[1:]))]
    if shape and not fitting and given in (shape[1:], shape, (*shape[1:], shape.channels)):
        raise AnasynError(f"An array of shape {given} is one image. Pass image[None].")
    if not readings or 0 in given[1:]:
        raise AnasynError(
            f"Images must be NHW, NHWC or NCHW with 1 or 3 channels, not of shape {given}."
        )
    if not fitting:
        found = Shape(*readings[0].shape[1:])
        raise AnasynError(f"The model takes {shape} images, but these are {found}.")
    if len(fitting) > 1 or (shape is None and images.ndim == 3 and given[2] in CHANNELS):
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
        cure = "Divide by 255" if low >= 0 and 2 < high <= 255 else "Rescale or clip them"
        raise AnasynError(
            f"Float pixels must lie in [0, 1], but these span [{low:.8g}, {high:.8g}]. {cure}."
        )
    return images
