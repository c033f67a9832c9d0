"""The one exception for mistakes that the user can cure."""

import importlib
import warnings


class AnasynError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the cure."""


def require(extra: str, *modules: str) -> None:
    """Stop with the cure, unless an optional extra's modules can be imported."""
    try:
        with warnings.catch_warnings(action="ignore"):
            for module in modules:
                importlib.import_module(module)
    except ImportError as error:
        raise AnasynError(
            f"That needs the extra `{extra}` ({str(error).splitlines()[0]}). In anasyn's folder, "
            f'run: pip install ".[{extra}]"'
        ) from error
