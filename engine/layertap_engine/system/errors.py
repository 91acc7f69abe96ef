"""The errors and notices that layertap shows. Each is one line that names the place and the remedy."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

log = logging.getLogger("layertap")

_CONTROL_CHARACTERS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PACKAGES_BY_EXTRA = {
    "torch": '"torch>=2.11" "transformers>=5" rouge-score',
    "plot": "matplotlib plotly",
    "hdf5": "h5py",
    "ray": "ray",
    "pandas": "pandas",
}


def printable(text: str) -> str:
    """Replace control characters by spaces, so that a user's text cannot send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


log.addFilter(_make_printable)


class LayertapError(Exception):
    """Work could not be finished. The command line exits with 1."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(LayertapError, ValueError):
    """An argument, a corpus, a model or a store cannot be used as given. The command line exits with 2."""


def first_line(error: BaseException) -> str:
    """Shorten another library's error to one line, so that it can be quoted in one of our messages."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


@contextmanager
def log_filtered(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Drop the messages that `keep` refuses, for as long as the block lasts."""
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 part` or `1,200 parts`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def check_utf8(what: str, value: str | os.PathLike[str]) -> None:
    """Refuse a string that cannot be encoded as UTF-8, since neither Arrow nor JSON can hold it.

    Such strings come from a terminal or a file system that uses another encoding.
    """
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{what}, {str(value)!a:.200}, is not UTF-8. Retype it, or rename the file.") from None


def require(module: str, reason: str, extra: str = "torch") -> Any:
    """Import a module that only an extra installs, or raise an error that says how to install it.

    `reason` is the first half of that error's sentence, such as "X is a T5 model".
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        remedy = f"Install layertap's {extra} extra, or run: pip install {_PACKAGES_BY_EXTRA[extra]}"
        raise InputError(f"{reason}, which needs {error.name}. {remedy}") from error
