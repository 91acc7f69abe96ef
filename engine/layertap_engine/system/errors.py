"""What layertap tells its user: errors and notices. Each is one line, and names the place and the remedy."""

import logging
import os

log = logging.getLogger("layertap")


class LayertapError(Exception):
    """Work could not be finished. The command line exits with 1."""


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
