"""Exceptions whose messages are written for users."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

WITHOUT_PYTHON_3_15_BUILD = frozenset({"onnxruntime", "h5py"})
"""The libraries that the extras in pyproject.toml install only under Python 3.14."""


class InputError(ValueError):
    """Invalid input from the user. The message names the cause, and commands print it without a traceback."""


class NotApplicable(InputError):
    """A method does not apply to this model, data or threat. An audit records the reason in its cell, and continues."""


class WriteError(InputError):
    """An output file cannot be written, for example because the disk is full."""


@contextmanager
def translate_write_errors(path: object) -> Iterator[None]:
    """Raise ``WriteError``, which names ``path``, in place of any ``OSError``."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {path}: {error.strerror or error}.") from error


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message for ``word``: the closest of ``choices``, then all of them."""
    names = list(choices)
    matches = get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    hint = f"Did you mean {matches[0]!r}? " if matches else ""
    return f"{hint}The choices are: {', '.join(names) or 'none'}."


def import_reference(reference: str) -> Any:
    """Return the object that ``module:object`` names."""
    try:
        return resolve_name(reference)
    except (Exception, SystemExit) as error:  # a training script may parse its arguments, or exit, on import
        raise InputError(f"{reference} cannot be imported: {type(error).__name__}: {error}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Return the optional library ``module``, or raise an ``InputError`` that names the ``extra`` to install."""
    try:
        return import_module(module)
    except ImportError:
        if module in WITHOUT_PYTHON_3_15_BUILD and sys.version_info >= (3, 15):
            raise InputError(
                f"This needs {module}, which has no build for Python 3.15 or later. "
                f"Install shaketable's extra [{extra}] under Python 3.14."
            ) from None
        raise InputError(
            f"This needs {module}, which is not installed. Install shaketable's extra [{extra}]."
        ) from None
