"""Run a function of tiles over any list of (image, group) pairs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CPU_PIXELS = 200_000
"""Pixels drawn at once on a CPU: the activations of a step then stay in the cache."""
ACCELERATOR_PIXELS = 32_000_000
"""Enough to keep a GPU busy, in a few gigabytes."""
PADDING_SHARE = 1 / 8
"""Starting another chunk costs about as much as drawing this share of a full one."""


class Pairs(NamedTuple):
    """Searches to run: image `images[i]` against group `groups[i]`."""

    images: Tensor
    groups: Tensor

    @classmethod
    def of(cls, groups: Tensor) -> "Pairs":
        """Each image against the groups in its row of `groups` (images, count)."""
        images = torch.arange(len(groups), device=groups.device)
        return cls(images.repeat_interleave(groups.shape[1]), groups.flatten())

    @classmethod
    def where(cls, table: Tensor) -> "Pairs":
        """The pairs whose entry in `table` (images, groups) is not zero."""
        return cls(*table.nonzero().unbind(1))

    def only(self, kept: Tensor) -> "Pairs":
        return Pairs(self.images[kept], self.groups[kept])

    def among(self, images: Tensor) -> tuple[Tensor, "Pairs"]:
        """Only the images that these pairs name, so that no other is encoded, and their pairs."""
        rows, places = self.images.unique(return_inverse=True)
        return images[rows], Pairs(places, self.groups)


def chunk_rows(pixels: int, device: torch.device) -> int:
    """How many drawings of this size to make at once."""
    return max(16, (CPU_PIXELS if device.type == "cpu" else ACCELERATOR_PIXELS) // pixels)


def bucketed(count: int, least: int, device: torch.device) -> Tensor:
    """range(count), with its last repeated up to one of few lengths: each must be compiled."""
    step = max(least, 2 ** (count.bit_length() - 1) // 4)
    return torch.arange(step * math.ceil(count / step), device=device).clamp(max=count - 1)


def map_tiles(
    function: Callable[[Tensor, Tensor], tuple[Tensor, ...]], groups: Tensor, rows: int
) -> list[Tensor]:
    """Call `function(tile_groups, pairs)` on chunks of at most `rows` pairs, and undo the tiling.

    `groups` holds each pair's group, and may not be empty. `pairs` (tiles, rows) indexes it. The
    function returns tensors (tiles, rows, ...), which come back as (pairs, ...).
    """
    order = groups.argsort(stable=True)
    results, covered = [], []
    for chunk in _chunks(groups.bincount().tolist(), rows):
        starts, counts = torch.tensor(chunk, device=groups.device).T[..., None]
        places = torch.arange(chunk[0][1], device=groups.device)
        pairs = order[starts + places.minimum(counts - 1)]  # a short tile repeats its last pair
        results.append([output.flatten(0, 1) for output in function(groups[pairs[:, 0]], pairs)])
        covered.append(pairs.where(places < counts, len(groups)).flatten())
    source = torch.cat(covered).argsort()[: len(groups)]  # the padding sorts last
    return [torch.cat(outputs).index_select(0, source) for outputs in zip(*results, strict=True)]


def _chunks(counts: list[int], rows: int) -> Iterator[list[tuple[int, int]]]:
    """Cut runs of `counts` sorted pairs into tiles (start, length), and pack like with like."""
    tiles, start = [], 0
    for count in filter(None, counts):
        length = math.ceil(count / math.ceil(count / rows))
        tiles += [(start + done, min(length, count - done)) for done in range(0, count, length)]
        start += count
    chunk: list[tuple[int, int]] = []
    padding = 0
    for tile in sorted(tiles, key=lambda tile: -tile[1]):
        if chunk:
            longest = chunk[0][1]
            padding += longest - tile[1]
            if (len(chunk) + 1) * longest > rows or padding > PADDING_SHARE * rows:
                yield chunk
                chunk, padding = [], 0
        chunk.append(tile)
    yield chunk
