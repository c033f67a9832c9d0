"""The flags of `train` and of the search, made from the fields of the configurations."""

import functools
from collections.abc import Container, Sequence
from dataclasses import fields, make_dataclass
from typing import Annotated, Any, get_args

import docstring_parser
from cyclopts import Group, Parameter, Token

from anasyn.configs import CONFIGS, DEFAULT_METHOD, Config, read_radius
from anasyn.errors import AnasynError

COMMON = ("radius", "attack", "lens", "start", "updates")
"""The settings that most people need, in that order."""
RADII = ("radius", "attack_radius")


def flags(only: Container[str] | None = None) -> Any:
    """A dataclass for cyclopts, in which a field is None unless its flag was given.

    With `only`, they are settings of a trained model's search.
    """
    kinds = {field.name: field.type for config in CONFIGS.values() for field in fields(config)}
    # A tree or a code reaches the command line as a name or a file.
    kinds = {name: str if str in get_args(kind) else kind for name, kind in kinds.items()}
    owners = dict.fromkeys(base for config in CONFIGS.values() for base in config.__mro__[:-1])
    helps = {
        entry.arg_name: entry.description
        for owner in owners
        for entry in docstring_parser.parse_from_object(owner).params
    }
    names = [name for name in dict.fromkeys([*COMMON, *kinds]) if only is None or name in only]
    chosen = []
    for name in names:
        group = _group(name) if only is None else "Search (the defaults are the model's own)"
        kind: Any = kinds[name]
        flag = Parameter(
            help=helps[name], group=group, converter=_radius if name in RADII else None
        )
        chosen.append((name, Annotated[kind | None, flag], None))
    holder = make_dataclass("Flags", chosen, kw_only=True)
    holder.__module__ = __name__  # cyclopts does not look inside the standard library's classes
    return Parameter(name="*")(holder)


def _radius(_: object, tokens: Sequence[Token]) -> float:
    return read_radius(tokens[0].value)


def _group(setting: str) -> Group:
    """Named after the methods that have it: all of them, then the default, then the most."""
    if setting in COMMON:
        return _titled("Main settings (any that you leave out are chosen from the data)", (0,))
    methods = [name for name, kind in CONFIGS.items() if hasattr(kind, setting)]
    listed = " and ".join(filter(None, [", ".join(methods[:-1]), methods[-1]]))
    title = f"Settings of {'all methods' if len(methods) == len(CONFIGS) else listed}"
    place = DEFAULT_METHOD not in methods, -len(methods), list(CONFIGS).index(methods[0])
    return _titled(title, (2, *place))


@functools.cache
def _titled(title: str, place: tuple[int, ...]) -> Group:
    return Group(title, sort_key=place)


def given(settings: object | None) -> dict[str, Any]:
    values = vars(settings) if settings else {}
    return {name: value for name, value in values.items() if value is not None}


def configure(kind: type[Config], settings: object | None, *, paper: bool) -> Config:
    changes = given(settings)
    if foreign := changes.keys() - {field.name for field in fields(kind)}:
        raise AnasynError(f"--{min(foreign).replace('_', '-')} is not a setting of {kind.name}.")
    return kind.paper(**changes) if paper else kind(**changes)
