"""Users' own trees and codes: their files, and the class names in them."""

import difflib
import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from anasyn.data.labels import positions_by_name, some_of
from anasyn.errors import AnasynError
from anasyn.guard import reads


def read_json(source: str, what: str) -> Any:
    """A JSON file, with lists as tuples. An object becomes pairs, so a repeated key shows."""

    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list | tuple) else value

    try:
        return tuples(json.loads(reads(Path(source)).read_bytes(), object_pairs_hook=tuple))
    except OSError as error:
        raise AnasynError(f"Cannot read {source} ({error.strerror}). {what}") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise AnasynError(f"{source} is not valid JSON ({error}).") from error


def match_once(names: Sequence[Any], classes: NDArray[Any], owner: str) -> list[int]:
    """The position of each name, if every class is named exactly once."""
    known, positions = positions_by_name(classes), []
    for name in names:
        text = unicodedata.normalize("NFC", str(name))
        position = known.get(name, known.get(str(name), known.get(text)))
        if position is None:
            close = difflib.get_close_matches(text, map(str, classes.tolist()), n=1)
            cure = f"Did you mean {close[0]!r}?" if close else f"They are {some_of(classes)}."
            raise AnasynError(f"The {owner} names {name!r}, which is not a class. {cure}")
        positions.append(position)
    if repeated := [position for position, count in Counter(positions).items() if count > 1]:
        raise AnasynError(f"The {owner} repeats {some_of(classes[repeated])}.")
    if missing := sorted(set(range(len(classes))) - set(positions)):
        raise AnasynError(f"The {owner} omits {some_of(classes[missing])}.")
    return positions
