"""Open a file, perhaps compressed, as bytes or as text. No other module decodes a user's file."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, size_of
from layertap_engine.system.errors import InputError, LayertapError, first_line

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# xopen misses how pzstd begins a file, and takes any text that begins with BZh for bzip2.
_FRAMED_ZSTD, _NOT_BZIP2 = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18"), re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")
_CHUNK_CHARACTERS = 1 << 18
_NUL = "holds a NUL character. Remove it or, if the file is UTF-16, give --encoding utf-16-le."
_UNDECODED = "is not {} text. Name the file's encoding with --encoding, such as cp1252."

NumberedLines = Iterator[tuple[int, str | Fault]]


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    """What to call it in messages and in the store."""
    encoding: str | None = None

    @classmethod
    def named(cls, name: PathLike) -> Self:
        return cls(Path(name).expanduser(), os.fspath(name))

    @contextmanager
    def binary(self) -> Iterator[Any]:
        """Decompressed, if its first bytes say that it is compressed."""
        from xopen import xopen

        try:
            with self.path.open("rb") as file:
                cast(Any, file.raw).name = None  # or xopen would go by the name, which may be wrong
                framed = _FRAMED_ZSTD.match(head := file.peek(10))
                yield file if _NOT_BZIP2.match(head) else xopen(file, "rb", threads=0, format="zst" if framed else None)
        except (Fault, LayertapError):
            raise
        except Exception as error:  # each decompressor has a kind of its own
            raise InputError(
                f"Cannot read {self.name}: {first_line(error)}. Check that the file is whole and readable."
            ) from error

    @contextmanager
    def cursor(self) -> Iterator["Cursor"]:
        with self._text() as text:
            yield Cursor(text)

    def read(self, count: int = -1) -> str:
        """The first characters, to tell the format by, or all, for a reader that checks its values."""
        with self._text() as text:
            text.reconfigure(errors="replace" if count > 0 else text.errors)
            return text.read(count)

    def lines(self) -> NumberedLines:
        """From 1, without their endings. Only LF, CRLF and CR end a line."""
        with self._text() as text:
            for number, whole in enumerate(iter(partial(_read_line, text), ""), 1):
                line = whole.removesuffix("\n")
                if len(line) > MAX_RECORD_BYTES // 4 and size_of(line) > MAX_RECORD_BYTES:
                    yield number, Fault(number, TOO_LARGE)
                    while whole and not whole.endswith("\n"):
                        whole = text.readline(1 << 20)
                else:  # files that were joined have marks inside
                    yield number, _fault_in(line, number, text.encoding) or line.removeprefix("\ufeff")

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        """A byte order mark beats `encoding`. Bad bytes are kept for `_fault_in`, so that only their record fails."""
        with self.binary() as file:
            head = file.peek(4)
            name = next((name for mark, name in _MARKS.items() if head.startswith(mark)), self.encoding or "utf-8")
            wide = codecs.lookup(name).name.startswith(("utf-16", "utf-32"))
            try:
                with io.TextIOWrapper(file, name, "surrogatepass" if wide else "surrogateescape") as text:
                    yield text
            except UnicodeError as error:
                reason = getattr(error, "reason", error)
                raise InputError(
                    f"{self.name} is not {name} text: {reason}. Check the file, and --encoding."
                ) from error


class Cursor:
    """A place in a text that is too large to hold. A reader looks ahead in `buffer`, from `at`, and then takes."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        self.buffer, self.at, self.line = "", 0, 1

    def read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed in linear time overall."""
        if more := self._text.read(max(_CHUNK_CHARACTERS, len(self.buffer) - self.at)):
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def take(self, stop: int | None = None) -> str | Fault:
        """Move on to `stop` in the buffer, or to its end."""
        taken, line = self.buffer[self.at : stop], self.line
        self.at, self.line = self.at + len(taken), line + taken.count("\n")
        return _fault_in(taken, line, self._text.encoding) or taken


def _read_line(text: io.TextIOWrapper) -> str:
    """A UTF-16 file that ends within a character loses only its last line."""
    try:
        return text.readline(MAX_RECORD_BYTES + 1)
    except UnicodeDecodeError as error:
        if error.reason != "truncated data":
            raise
        text.seek(0, io.SEEK_END)
        return "\udcff"


def _fault_in(text: str, line: int, encoding: str) -> Fault | None:
    """`text` starts on `line`."""
    place, reason = text.find("\0"), _NUL
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        if not 0 <= place < error.start:
            place, reason = error.start, _UNDECODED.format(encoding)
    if place < 0:
        return None
    return Fault(line + text.count("\n", 0, place), reason, opens_a_quote=text.count('"') % 2 == 1)


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-8, cp1252 or latin-1.") from error
