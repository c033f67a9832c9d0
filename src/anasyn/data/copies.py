"""The one notion of a copy: the same picture, perhaps saved as JPEG, resized or inverted.

An image's *fingerprint* is the signs of its 255 lowest cosine frequencies, in grey. Blurring keeps
those signs, inversion flips them all, and JPEG flips only the weak ones. So the distance from an
image to a fingerprint is the share of the image's amplitude whose signs disagree with it.

No one threshold suits all data: two people's digit 1 can be closer than a texture and its JPEG.
As in Lowe's ratio test (2004), a copy must be far closer than the image's other neighbours are.
"""

import hashlib
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from anasyn.data.images import to_unit
from anasyn.progress import track
from anasyn.seeds import stream

FREQUENCIES = 16
"""Along each side. With 12, handwritten digits are taken for each other ten times as often."""
FINGERPRINT_BYTES = FREQUENCIES**2 // 8
NEIGHBOUR = 8
RATIO = 0.15
"""A copy lies within this share of the distance to the NEIGHBOUR-th nearest fingerprint."""
ALWAYS_WITHIN, NEVER_BEYOND = 0.002, 0.025
"""Limits on that distance: for a picture with more copies than NEIGHBOUR, and for a small set."""
MIN_FREQUENCIES = 24
"""With fewer above half a grey level, signs could agree by chance. Only equal pixels then count."""
LUMA = (0.299, 0.587, 0.114)
"""The grey of ITU-R 601, which is the part of a colour picture that JPEG keeps best."""
BUCKETS, CANDIDATES = 1024, 32
"""For speed, the coarsest quarter of the signs first picks the best fingerprint in each bucket.
Only the best few of those are compared in full."""
SCORES_AT_ONCE = 6_000_000


def fingerprints(images: Tensor, known: Tensor | None = None) -> Tensor:
    """(distinct images, 32) uint8, for NCHW images and any `known`. Sorting hides their order."""
    prints = _describe(images)[1]
    prints = prints if known is None else torch.cat([known, prints])
    return prints[_distinct(prints)[0]]


def link_copies(images: Tensor, *, progress: bool = False) -> NDArray[np.int64]:
    """(2, links): pairs of images that are copies. Following links joins all copies of one."""
    amplitudes, prints = _describe(images)
    firsts, inverse = _distinct(prints)
    near = _near(amplitudes, firsts, prints[firsts], same_set=True, progress=progress)
    return np.hstack([[np.arange(len(images)), firsts[inverse]], firsts[near]])


def has_copy_in(images: Tensor, known: Tensor, *, progress: bool = False) -> NDArray[np.bool_]:
    """Which images are copies of one whose fingerprint is among `known`."""
    amplitudes, prints = _describe(images)
    firsts, inverse = _distinct(torch.cat([known, prints]))
    found: NDArray[np.bool_] = firsts[inverse][len(known) :] < len(known)
    rest, distinct = np.flatnonzero(~found), known[firsts[firsts < len(known)]]
    found[rest[_near(amplitudes, rest, distinct, same_set=False, progress=progress)[0]]] = True
    return found


def checksums(images: Tensor) -> Tensor:
    """An int64 for each image: the same for equal 8-bit pixels, and hardly ever otherwise."""
    factors = torch.randint(-(2**63), 2**63 - 1, (images[0].numel(),), generator=stream("print"))
    levels = (_levels(batch).round().long().flatten(1) for batch in images.split(_at_once(images)))
    return torch.cat([(some * factors).sum(1) for some in levels])  # the sums wrap around


def _describe(images: Tensor) -> tuple[Tensor, Tensor]:
    """Signed amplitudes (images, 256), whose sizes add up to 1, and the fingerprints."""
    down, across = (_cosines(side) for side in images.shape[2:])
    luma = torch.tensor(LUMA if images.shape[1] == 3 else (1,), dtype=torch.float64)
    amplitudes = torch.empty(len(images), FREQUENCIES**2, dtype=torch.float32)
    prints = np.empty((len(images), FINGERPRINT_BYTES), np.uint8)
    for rows in torch.arange(len(images)).split(_at_once(images)):
        levels = _levels(images[rows]).double()
        grey = torch.einsum("nchw,c->nhw", levels, luma)
        spectra = (down @ (grey - grey.mean((1, 2), keepdim=True)) @ across.T).flatten(1)
        # An image and its negative get one fingerprint: that whose strongest sign is positive.
        spectra *= spectra.gather(1, spectra.abs().argmax(1, keepdim=True)).sign()
        prints[rows.numpy()] = np.packbits((spectra > 1e-3).numpy(), axis=1)
        too_plain = (spectra.abs() > 0.5).sum(1) < MIN_FREQUENCIES
        amplitudes[rows] = (F.normalize(spectra, p=1) * ~too_plain[:, None]).float()
        for row, pixels in zip(rows[too_plain].tolist(), levels[too_plain], strict=True):
            prints[row] = list(hashlib.sha256(pixels.round().byte().numpy().tobytes()).digest())
    return amplitudes, torch.from_numpy(prints)


def _cosines(side: int) -> Tensor:
    """(FREQUENCIES, side): the DCT's first rows, and zeros where a short side has no more."""
    frequencies = torch.arange(FREQUENCIES, dtype=torch.float64)[:, None]
    waves = torch.cos(frequencies * (2 * torch.arange(side) + 1) * math.pi / (2 * side))
    return math.sqrt(2 / side) * waves * (frequencies < side)


def _near(
    amplitudes: Tensor, chosen: NDArray[Any], prints: Tensor, *, same_set: bool, progress: bool
) -> NDArray[np.int64]:
    """(2, links): places in `chosen` images, with the fingerprints of which they are copies."""
    signs = torch.from_numpy(np.unpackbits(prints.numpy(), axis=1)).char().mul_(2).sub_(1)
    signs = F.pad(signs, (0, 0, 0, BUCKETS - len(signs) % BUCKETS))
    coarse = torch.cartesian_prod(*[torch.arange(FREQUENCIES)] * 2).amax(1) < FREQUENCIES // 2
    coarse_signs = signs[:, coarse].T.contiguous().float()
    batches = torch.arange(len(chosen)).split(max(16, SCORES_AT_ONCE // len(signs)))
    links, buffer = [], coarse_signs.new_empty(len(batches[0]), len(signs))
    for rows in track(batches, "Looking for copies", show=progress):
        some = amplitudes[chosen[rows.numpy()]]
        scores = torch.mm(some[:, coarse], coarse_signs, out=buffer[: len(rows)]).abs_()
        if same_set:
            scores[torch.arange(len(rows)), rows] = -1
        scores = scores.unflatten(1, (-1, BUCKETS))  # (rows, fingerprints in a bucket, BUCKETS)
        buckets = scores.amax(1).topk(CANDIDATES).indices
        places = scores.gather(2, buckets[:, None].expand(-1, scores.shape[1], -1)).argmax(1)
        candidates = BUCKETS * places + buckets  # (rows, CANDIDATES)
        distances = (1 - (signs[candidates].float() @ some[..., None])[..., 0].abs()) / 2
        if same_set:
            distances[candidates == rows[:, None]] = 1
        limits = (RATIO * distances.kthvalue(NEIGHBOUR).values).clamp(ALWAYS_WITHIN, NEVER_BEYOND)
        # A tiny image has fewer signs, so more of its agreement is chance.
        limits *= (some.count_nonzero(dim=1) / some.shape[1]).sqrt()
        row, rank = (distances < limits[:, None]).nonzero().T
        links.append(torch.stack([rows[row], candidates[row, rank]]))
    return torch.cat(links, dim=1).numpy()


def _distinct(prints: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first row of each distinct fingerprint, and for every row which of those it equals."""
    rows = np.ascontiguousarray(prints.numpy()).view(f"V{FINGERPRINT_BYTES}")[:, 0]
    return np.unique(rows, return_index=True, return_inverse=True)[1:]


def _levels(images: Tensor) -> Tensor:
    return 255 * to_unit(images)


def _at_once(images: Tensor) -> int:
    return max(1, 500_000 // math.prod(images.shape[1:]))
