"""The flags of `train` and of the search, made from the fields of the configurations."""

from collections.abc import Container
from dataclasses import fields, make_dataclass
from typing import Annotated, Any, get_args

import docstring_parser
from cyclopts import Parameter

from anasyn.configs import CONFIGS, Config
from anasyn.errors import AnasynError


def flags(group: str, only: Container[str] | None = None) -> Any:
    """A dataclass for cyclopts, in which a field is None unless its flag was given."""
    kinds = {field.name: field.type for config in CONFIGS.values() for field in fields(config)}
    # A tree or a code reaches the command line as a name or a file.
    kinds = {name: str if str in get_args(kind) else kind for name, kind in kinds.items()}
    owners = dict.fromkeys(base for config in CONFIGS.values() for base in config.__mro__[:-1])
    helps = {
        entry.arg_name: entry.description
        for owner in owners
        for entry in docstring_parser.parse_from_object(owner).params
    }
    annotated: Any = Annotated
    chosen = [
        (name, annotated[kind | None, Parameter(help=helps[name], group=group)], None)  # type: ignore[operator]
        for name, kind in kinds.items()
        if only is None or name in only
    ]
    holder = make_dataclass("Flags", chosen, kw_only=True)
    holder.__module__ = __name__  # cyclopts does not look inside the standard library's classes
    return Parameter(name="*")(holder)


def given(settings: object | None) -> dict[str, Any]:
    values = vars(settings) if settings else {}
    return {name: value for name, value in values.items() if value is not None}


def configure(kind: type[Config], settings: object | None, *, paper: bool) -> Config:
    changes = given(settings)
    if foreign := changes.keys() - {field.name for field in fields(kind)}:
        raise AnasynError(f"--{min(foreign).replace('_', '-')} is not a setting of {kind.name}.")
    return kind.paper(**changes) if paper else kind(**changes)
