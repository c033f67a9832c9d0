"""Private random streams, so that no global random state is ever read or changed."""

import hashlib

import torch


def seed_for(*key: int | float | str) -> int:
    """A 32-bit seed that depends on the whole key and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest())


def stream(*key: int | float | str) -> torch.Generator:
    """A CPU generator for the key. Drawing on the CPU gives every device the same numbers."""
    return torch.Generator().manual_seed(seed_for(*key))
