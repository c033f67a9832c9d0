"""Labels of any one type, and their positions among a model's classes."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anasyn.errors import AnasynError

Labels = Tensor | NDArray[Any] | Sequence[Any]

MAX_CLASSES = 50_000
"""Training keeps a table of classes against groups. More are nearly always a column of ids."""
MIN_LIKENESS = 0.83
"""By difflib's ratio. One wrong letter in six is a slip, but horse is not house."""


def as_labels(labels: Labels, count: int) -> NDArray[Any]:
    """One label for each of `count` images: all integers, strings, booleans or finite floats."""
    array = labels.cpu().numpy() if isinstance(labels, Tensor) else labels
    if not isinstance(array, np.ndarray) or array.dtype == object:
        values = np.array(array, dtype=object)
        # NumPy would quietly turn [1, "a"] into strings.
        kinds = {np.asarray(value).dtype.kind for value in values.flat}
        if len(kinds) > 1 and not kinds <= set("iuf"):
            names = " and ".join(sorted({type(value).__name__ for value in values.flat}))
            raise AnasynError(f"Labels must be all of one type, but these mix {names}.")
        array = np.array(values.tolist())
    if array.shape not in ((count,), (count, 1)):
        raise AnasynError(
            f"There are {count:,} images, but the labels have shape {array.shape}. "
            "Give one label per image."
        )
    if array.dtype.kind == "S":
        array = np.char.decode(array)
    if array.dtype.kind not in "iuUbf":
        raise AnasynError(f"Labels must be numbers or strings, not {array.dtype}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise AnasynError("Some labels are NaN or infinite. Remove those images.")
    return array.reshape(count)


def named(labels: NDArray[Any], names: NDArray[Any] | None) -> NDArray[Any]:
    """Positions in `names` become those names."""
    if names is None or labels.dtype.kind in "US":
        return labels
    if not np.isin(labels, np.arange(len(names))).all():
        raise AnasynError(
            f"With {len(names)} class names, labels must run from 0 to {len(names) - 1}, "
            f"but these run from {labels.min()} to {labels.max()}."
        )
    if len(np.unique(names)) < len(names):
        raise AnasynError("The list of class names gives two classes the same name.")
    return np.asarray(names[labels.astype(int)])


def check_spelling(labels: Iterable[Any], source: object) -> None:
    """A and a may well be two classes. Cat and cat are one, or a mistake."""
    spellings: dict[str, str] = {}
    for label in sorted({str(label) for label in labels if isinstance(label, str)}):
        other = spellings.setdefault(_spelling_key(label), label)
        is_wide = any(unicodedata.east_asian_width(letter) == "F" for letter in label + other)
        if other != label and (max(len(label), len(other)) > 1 or is_wide):
            raise AnasynError(
                f"{source}: it has the labels {other!r} and {label!r}. Spell each class one way."
            )


def _spelling_key(label: str) -> str:
    """Without case, width, accents, stray marks, leading zeros, and gaps beside letters."""
    text = unicodedata.normalize("NFKD", label).casefold()
    text = re.sub(r"\x1b\[[\d;]*m|[\u00ad\u200b-\u200f\u2060\ufeff]", "", text)  # all invisible
    if len(text) > 4:  # in shorter names, such as syllables, an accent may be the whole point
        text = re.sub(r"[\u0300-\u036f]", "", text)
    text = text.strip(" '\"`").rstrip(" .,;:")
    text = re.sub(r"(?<=[^\W\d_])[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d_])", "", text)
    text = re.sub(r"^0+(?=\d+$)|(?<=\d),(?=\d{3}\b)", "", text)
    return text or label


def find_classes(labels: NDArray[Any]) -> tuple[NDArray[Any], Tensor]:
    """The sorted classes, and each label's position among them."""
    classes, positions = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        found = f"only the class {classes[0].item()!r}" if len(classes) else "no images"
        raise AnasynError(f"Training needs at least two classes, but the data has {found}.")
    if len(classes) > MAX_CLASSES:
        raise AnasynError(
            f"The data has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}."
        )
    return classes, torch.from_numpy(positions)


def positions_by_name(classes: NDArray[Any]) -> dict[Any, int]:
    """Each class's position, under its label and under its label as text."""
    return {key: at for at, name in enumerate(classes.tolist()) for key in (name, str(name))}


def some_of(labels: NDArray[Any]) -> str:
    """The first few, for a message."""
    return ", ".join(map(repr, labels[:10].tolist())) + ", ..." * (len(labels) > 10)


def are_among(classes: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Matched by name, as in `positions_in`."""
    position = positions_by_name(classes)
    return np.array([y in position or str(y) in position for y in labels.tolist()], dtype=bool)


def known_labels(classes: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Which labels are among `classes`. It is an error if none is, or if one is nearly."""
    known = are_among(classes, labels)
    if len(labels) and not known.any():
        positions_in(classes, labels)
    names = [str(name) for name in classes.tolist()]
    for label in np.unique(labels[~known]).tolist():
        if (meant := _misspelled(str(label), names)) is not None:
            raise AnasynError(
                f"The label {label!r} is not one of the model's classes, but is nearly {meant!r}. "
                "Spell it as the model does, or name it more clearly apart."
            )
    return known


def _misspelled(label: str, names: list[str]) -> str | None:
    """The name of which `label` is another spelling, a plural or a slip, if there is one."""

    def slips(key: str, others: Iterable[str]) -> list[str]:
        numbers = re.findall(r"\d+", key)  # speed_30 is no slip for speed_50
        alike = (other for other in others if re.findall(r"\d+", other) == numbers)
        return difflib.get_close_matches(key, alike, n=1, cutoff=MIN_LIKENESS)

    key, by_key = _spelling_key(label), {_spelling_key(name): name for name in names}
    if key in by_key:
        return by_key[key] if max(len(label), len(by_key[key])) > 1 else None
    plurals = (key + "s", key + "es", key.removesuffix("s"), key.removesuffix("es"))
    if len(key) > 2 and (found := [other for other in plurals if other in by_key]):
        return by_key[found[0]]
    # Where the classes' own names are as alike, such as gesture_a and gesture_b, so is a new one.
    if (found := slips(key, by_key)) and not slips(found[0], by_key.keys() - {found[0]}):
        return by_key[found[0]]
    return None


def positions_in(classes: NDArray[Any], labels: NDArray[Any]) -> Tensor:
    """Each label's position among `classes`, matched by name: 7, 7.0 and "7" are one class."""
    position = positions_by_name(classes)
    found = [position.get(label, position.get(str(label))) for label in labels.tolist()]
    if None in found:
        unknown = labels[found.index(None)].item()
        raise AnasynError(
            f"The label {unknown!r} is not one of the model's classes ({some_of(classes)})."
        )
    return torch.tensor(found, dtype=torch.long)
