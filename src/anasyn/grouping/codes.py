"""Output codes. A codebook is a bool matrix (classes, bits), whose rows are the codewords."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.errors import AnasynError
from anasyn.grouping.distances import Distances
from anasyn.grouping.groups import Sides
from anasyn.grouping.names import match_once
from anasyn.grouping.splits import greedy_tree
from anasyn.grouping.trees import leaves
from anasyn.seeds import stream

THESIS_SUBSETS = ({0, 1, 2, 3, 9}, {0, 1, 4, 5, 8}, {0, 2, 4, 6, 8}, {5, 6, 7, 8, 9})
SWEEPS = 8
MAX_PARITIES = 1024
RESTARTS = 8


def fewest_bits(classes: int) -> int:
    return (classes - 1).bit_length()


def sides_of(codebook: Tensor) -> list[Sides]:
    """For each bit, the classes in which it is 0, and those in which it is 1."""
    return [((~bit).nonzero()[:, 0].tolist(), bit.nonzero()[:, 0].tolist()) for bit in codebook.T]


def thesis_code(classes: int) -> Tensor:
    """Figure 2.6."""
    if classes != 10:
        raise AnasynError(f"The thesis's code is for 10 classes, and the data has {classes}.")
    return torch.tensor([[digit in subset for subset in THESIS_SUBSETS] for digit in range(10)])


def similar_code(distances: Distances, bits: int) -> Tensor:
    """A balanced minimal code in which like classes share most bits, and then parity bits."""
    words = _balanced_words(len(distances))
    codebook = torch.empty_like(words)
    codebook[leaves(greedy_tree(distances))] = words
    codebook = _swap_words(codebook, distances.likeness())
    return torch.cat([codebook, _parities(codebook, bits - words.shape[1])], dim=1)


def check_bits(classes: int, bits: int) -> None:
    fewest = fewest_bits(classes)
    most = fewest + len(_masks(_balanced_words(classes)))
    if not fewest <= bits <= most:
        raise AnasynError(f"For {classes} classes, bits must be from {fewest} to {most}.")


def _binary(numbers: Tensor, bits: int) -> Tensor:
    return (numbers[:, None] >> torch.arange(bits).flip(0)) % 2 == 1


def _balanced_words(count: int) -> Tensor:
    """Spread evenly, in counting order. They come with their complements, so bits are balanced."""
    bits, half = fewest_bits(count), (count + 1) // 2
    lower = _binary(torch.arange(half) * 2 ** (bits - 1) // half, bits)
    return torch.cat([lower, ~lower.flip(0)])[:count]


def _swap_words(codebook: Tensor, likeness: Tensor) -> Tensor:
    """Let pairs of classes trade codewords, while that raises the like classes' agreement."""
    signs = 2 * codebook.float() - 1
    for _ in range(SWEEPS):
        pull, before = likeness @ signs, signs.clone()
        for one in range(len(signs)):
            change = signs - signs[one]
            gains = (change * (pull[one] - pull)).sum(1) - likeness[one] * change.square().sum(1)
            gain, other = gains.max(0)
            if gain > 1e-5:
                pull += (likeness[one] - likeness[other]).outer(change[other])
                signs[[one, int(other)]] = signs[[int(other), one]]
        if signs.equal(before):
            break
    return signs > 0


def _xor(words: Tensor, masks: Tensor) -> Tensor:
    """(words, masks): the parity of each word's bits under each mask."""
    return (words.float() @ masks.float().T) % 2 == 1


def _masks(words: Tensor) -> Tensor:
    """The sets of bits whose parities split these words in new ways."""
    bits = words.shape[1]
    numbers = torch.randperm(2**bits, generator=stream("masks"))[:MAX_PARITIES]
    masks = _binary(torch.cat([numbers[:1] * 0, 2 ** torch.arange(bits), numbers]), bits)
    splits = _xor(words, masks)
    first: dict[bytes, int] = {}
    for number, split in enumerate((splits ^ splits[:1]).T):
        first.setdefault(split.numpy().tobytes(), number)
    return masks[[number for number in first.values() if number > bits]]


def _parities(codebook: Tensor, count: int) -> Tensor:
    """The parity bits of a linear code with few light words, as Hamming's has.

    In a linear code, the distances between words are the weights of words. Each mask in turn is
    replaced by the best other one, from several random starts.
    """
    if count == 0:
        return codebook[:, :0]
    bits, masks = codebook.shape[1], _masks(codebook)
    messages = _binary(torch.arange(1, 2**bits), bits)
    decay = torch.where(_xor(messages, masks), 1 / 16, 1.0).double()  # of a word's lightness
    plain = 16.0 ** -messages.sum(1).double()

    def improved(chosen: Tensor) -> Tensor:
        for place in list(range(count)) * 2:
            others = chosen[torch.arange(count) != place]
            lightness = (plain * decay[:, others].prod(1)) @ decay
            chosen[place] = lightness.index_fill(0, others, torch.inf).argmin()
        return chosen

    starts = (torch.randperm(len(masks), generator=stream("parity", n)) for n in range(RESTARTS))
    candidates = (improved(start[:count]) for start in starts)
    best = min(candidates, key=lambda chosen: float(plain @ decay[:, chosen].prod(1)))
    return _xor(codebook, masks[best])


def spelled(codebook: Tensor, classes: NDArray[Any]) -> tuple[tuple[Any, str], ...]:
    """Pairs such as ("cat", "0110")."""
    words = ("".join(map(str, row)) for row in codebook.int().tolist())
    return tuple(zip(classes.tolist(), words, strict=True))


def read_code(rows: Any, classes: NDArray[Any]) -> Tensor:
    """From pairs of a name and its bits, or from a row of bits for each class in order."""
    if not isinstance(rows, tuple):
        raise AnasynError("A code must map each class to its bits, or be a matrix.")
    if all(isinstance(row, tuple) and len(row) == 2 and _is_word(row[1]) for row in rows):
        positions = match_once([name for name, _ in rows], classes, "code")
        rows = [row[1] for _, row in sorted(zip(positions, rows, strict=True))]
    elif len(rows) != len(classes):
        raise AnasynError(f"The code has {len(rows)} rows, and the data {len(classes)} classes.")
    names, owners = classes.tolist(), dict[tuple[bool, ...], Any]()
    for name, row in zip(names, rows, strict=True):
        if not (_is_word(row) and row and set(row) <= {0, 1, -1, "0", "1"}):
            raise AnasynError(f"The codeword of {name!r} must be 0s and 1s, not {row!r}.")
        if len(row) != len(rows[0]):
            raise AnasynError(f"The codewords of {names[0]!r} and {name!r} differ in length.")
        word = tuple(bit in (1, "1") for bit in row)
        if word in owners:
            raise AnasynError(f"The code gives {owners[word]!r} and {name!r} the same codeword.")
        owners[word] = name
    codebook = torch.tensor(list(owners))
    _check_columns(codebook)
    return codebook


def _is_word(value: object) -> bool:
    return isinstance(value, str | tuple)


def _check_columns(codebook: Tensor) -> None:
    seen: dict[tuple[bool, ...], int] = {}
    for number, split in enumerate((codebook ^ codebook[:1]).T.tolist(), 1):
        if not any(split):
            raise AnasynError(f"Bit {number} of the code is the same for all classes. Remove it.")
        if (earlier := seen.setdefault(tuple(split), number)) != number:
            raise AnasynError(
                f"Bits {earlier} and {number} of the code split the classes alike. Remove one."
            )
