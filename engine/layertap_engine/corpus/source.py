"""Open a file, perhaps compressed, as bytes or as numbered lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, size_of
from layertap_engine.errors import InputError, first_line

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(
        pa.CompressedInputStream(file, "zstd")
    ),
}
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Undecodable bytes become a lone surrogate, so that the error can name their line.
codecs.register_error("layertap-mark", lambda error: ("\udcff", getattr(error, "end", 0)))

Lines = Iterator[tuple[int, str | Fault]]


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    """What to call it in messages and in the store."""
    encoding: str | None

    @contextmanager
    def binary(self) -> Iterator[Any]:
        """Decompressed, if its first bytes say that it is compressed."""
        try:
            with self.path.open("rb") as file:
                head = file.peek(10)
                opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)
                yield opener(file) if opener else file
        except (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(
                f"Cannot read {self.name}: {reason}. Check that the file is whole and readable."
            ) from error

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        """With every line ending as LF. A byte order mark beats `encoding`."""
        with self.binary() as file:
            head = file.peek(4)
            name = next((name for mark, name in _MARKS.items() if head.startswith(mark)), self.encoding or "utf-8")
            try:
                with io.TextIOWrapper(file, name, "layertap-mark") as text:
                    yield text
            except UnicodeError as error:
                raise InputError(f"Cannot decode {self.name}: {first_line(error)}. Try another --encoding.") from error

    def lines(self) -> Lines:
        """From 1, without their endings. Only LF, CRLF and CR end a line."""
        with self.text() as text:
            for number, whole in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
                line = whole.removesuffix("\n")
                if len(line) > MAX_RECORD_BYTES // 4 and size_of(line) > MAX_RECORD_BYTES:
                    yield number, Fault(number, TOO_LARGE)
                    while whole and not whole.endswith("\n"):
                        whole = text.readline(1 << 20)
                elif fault := check_text(line, number, text.encoding):
                    fault.opens_a_quote = line.count('"') % 2 == 1
                    yield number, fault
                else:
                    yield number, line.removeprefix("\ufeff")  # files that were joined have marks inside


def check_text(text: str, line: int, encoding: str) -> Fault | None:
    """The fault, if `text`, which starts on `line`, was not decoded cleanly."""
    clean = "\0" not in text and (text.isascii() or _encodes(text))
    if clean or not (found := _NOT_TEXT.search(text)):
        return None
    line += text.count("\n", 0, found.start())
    if found[0] == "\0":
        return Fault(line, "holds a NUL character. Remove it or, if the file is UTF-16, give --encoding utf-16-le.")
    return Fault(line, f"is not {encoding} text. Name the file's encoding with --encoding, such as cp1252.")


def _encodes(text: str) -> bool:
    """Many times faster than searching for a surrogate."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-8, cp1252 or latin-1.") from error
