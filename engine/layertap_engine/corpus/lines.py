"""Read a file, perhaps compressed, as numbered lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from layertap_engine.errors import InputError, first_line

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\ud800-\udfff]")

# Undecodable bytes become a lone surrogate, so that the error can name their line.
codecs.register_error("layertap-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Lines from 1, without their endings. Only LF, CRLF and CR end a line. A byte order mark beats `encoding`."""
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            head = file.peek(4)
            name = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding or "utf-8")
            for number, line in enumerate(io.TextIOWrapper(file, name, "layertap-mark"), 1):
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number} holds a NUL character. Remove it; or, if the file is UTF-16, give "
                        "--encoding utf-16-le; or, if it is compressed, end its name in .gz, .bz2 or .xz."
                    )
                if _NOT_TEXT.search(line):
                    raise InputError(
                        f"{path}, line {number} is not {name} text. "
                        "Name the file's encoding with --encoding, such as cp1252 or utf-16-le."
                    )
                yield number, line.removeprefix("\ufeff").removesuffix("\n")  # joined files have marks inside
    except UnicodeError as error:
        raise InputError(f"Cannot decode {path}: {first_line(error)}. Choose another --encoding.") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {reason}. Check that the file is whole and readable.") from error


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-8, cp1252 or latin-1.") from error
