"""What layertap tells its user: errors and notices. Each is one line, and names the place and the remedy."""

import logging
import os
import re

log = logging.getLogger("layertap")
_OBEYED = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A user's text, without the characters that a terminal would obey."""
    return _OBEYED.sub(" ", text)


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_made_printable)


class LayertapError(Exception):
    """Work could not be finished. The command line exits with 1."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(LayertapError, ValueError):
    """An argument, a corpus, a model or a store cannot be used as given. The command line exits with 2."""


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut to fit in one of ours."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def check_utf8(what: str, value: str | os.PathLike[str]) -> None:
    """A terminal or a file system in another encoding gives strings that neither Arrow nor JSON takes."""
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{what}, {str(value)!a:.200}, is not UTF-8. Retype it, or rename the file.") from None
