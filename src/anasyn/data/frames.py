"""Arrays of any size become images of one, exactly as files with their pixels would."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anasyn.data.images import Images, Shape, as_pictures, as_tensor, read_all, to_unit
from anasyn.errors import AnasynError

MAX_CHANNELS = 4
"""A last axis that is no longer than this is taken for a frame's channels, and not for a side."""


def prepared(frames: Images, shape: Shape) -> Tensor:
    """Checked NCHW images of `shape`, from one frame, a batch, or a sequence of any frames."""
    if (pictures := as_pictures(frames)) is not None:
        return read_all(pictures, shape)
    if isinstance(frames, Sequence):
        return torch.cat([to_unit(_one(frame, shape)) for frame in frames])
    array: Any = frames if isinstance(frames, Tensor) else np.asarray(frames)
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= MAX_CHANNELS):
        return _one(array, shape)
    if isinstance(array, Tensor) and array.ndim == 3 and len(array) == 3:
        raise AnasynError(
            f"A tensor of shape {tuple(array.shape)} could be one colour frame or three grey ones. "
            "Pass [frame], or list(frames)."
        )
    return resized(as_tensor(array), shape)


def resized(images: Tensor, shape: Shape) -> Tensor:
    """NCHW images of any one shape."""
    if Shape(*images.shape[1:]) == shape:
        return images
    levels = ((255 * to_unit(image)).round().byte().permute(1, 2, 0).squeeze(2) for image in images)
    each = [read_all([Image.fromarray(some.cpu().numpy())], shape) for some in levels]
    return torch.cat(each) if each else images.new_zeros(0, *shape)


def _one(frame: Any, shape: Shape) -> Tensor:
    return read_all([frame], shape) if as_pictures(frame) else resized(as_tensor([frame]), shape)
