"""The one exception for mistakes that the user can cure."""

import importlib
import os
import warnings


class AnasynError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the cure."""


def first_line(error: BaseException) -> str:
    """Of another library's message, for use inside one of ours."""
    return str(error).strip().partition("\n")[0][:200]


def require(extra: str, *modules: str) -> None:
    """Stop with the cure, unless an optional extra's modules can be imported."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # else foolbox needs the program git
    try:
        with warnings.catch_warnings(action="ignore"):
            for module in modules:
                importlib.import_module(module)
    except ImportError as error:
        raise AnasynError(
            f"That needs the extra `{extra}` ({first_line(error)}). In anasyn's folder, "
            f'run: pip install ".[{extra}]"'
        ) from error
