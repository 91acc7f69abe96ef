"""Open a file, perhaps compressed, as bytes or as text. No other module decodes a user's file."""

import codecs
import io
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, size_of
from layertap_engine.storage.download import download
from layertap_engine.storage.locations import locate, without_secrets
from layertap_engine.system.errors import InputError, LayertapError, first_line
from .spool import Spool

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

_LINE = re.compile(r"[^\n]*")
_HEAD_LINES, _HEAD_CHARACTERS = 1000, 1 << 18

NumberedLines = Iterator[tuple[int, str | Fault | Blank]]
Head = list[tuple[int, str]]
"""The first lines that hold something, with their numbers."""

codecs.register_error("layertap-mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class Source:
    file: Path | Spool | bytes
    name: str
    """What to call it in messages and in the store."""
    encoding: str | None = None
    sheet: str | None = None
    """Of a workbook."""
    split: str | None = None
    """If it is part of a saved `DatasetDict`."""
    first_line: int = 1
    """If it is later than 1, `file` is a stretch from the middle of one, as plain UTF-8."""

    @classmethod
    def named(cls, name: PathLike, encoding: str | None = None, sheet: str | None = None) -> Self:
        """A URL's copy lasts as long as the result."""
        if isinstance(place := locate(name), Path):
            return cls(place, os.fspath(name), encoding, sheet)
        folder = tempfile.TemporaryDirectory(prefix="layertap-")
        (copy, url), *others = download(place, Path(folder.name)).items()
        if others:
            raise InputError(f"{without_secrets(place)} matches several files. Name one.")
        weakref.finalize(source := cls(copy, url, encoding, sheet), folder.cleanup)
        return source

    @contextmanager
    def raw(self) -> Iterator[io.BufferedReader]:
        try:
            with _opened(self.file) as file:
                yield file
        except (Fault, LayertapError):
            raise
        except Exception as error:  # each decompressor and each format's library has a kind of its own
            raise InputError(
                f"Cannot read {self.name}: {first_line(error)}. Check that the file is whole and readable."
            ) from error

    @contextmanager
    def binary(self, *, seekable: bool = False) -> Iterator[Any]:
        """Decompressed, if its first bytes say that it is compressed."""
        from xopen import xopen

        with self.raw() as file, ExitStack() as stack:
            cast(Any, file.raw).name = None  # or xopen would go by the name, which may be wrong
            framed = _FRAMED_ZSTD.match(head := file.peek(10))
            plain: Any = (
                file
                if _NOT_BZIP2.match(head) or self.first_line > 1
                else xopen(file, "rb", threads=0, format="zst" if framed else None)
            )
            if seekable and plain is not file:
                shutil.copyfileobj(plain, copy := stack.enter_context(tempfile.TemporaryFile()))
                (plain := copy).seek(0)
            yield plain

    def is_utf8(self, head: bytes) -> bool:
        """Given its first bytes, once decompressed."""
        return codecs.lookup(_encoding_of(head, self.encoding)).name == "utf-8"

    @contextmanager
    def cursor(self) -> Iterator["Cursor"]:
        with self._text() as text:
            yield Cursor(text, self.first_line)

    def read(self, count: int = -1) -> str:
        """The first characters, to tell the format by, or all, for a reader that checks its values."""
        with self._text() as text:
            text.reconfigure(errors="replace" if count > 0 else text.errors)
            return text.read(count)

    def lines(self, first: int = 1, row: re.Pattern[str] = _LINE, filler: str = "") -> NumberedLines:
        """From line `first`, without their endings. Only LF, CRLF and CR end a line.

        `row` may match several lines, which then come as one. A line of only white space and `filler` is blank.
        """
        empty = rf"[\s\ufeff{re.escape(filler)}]*"
        blank, run = re.compile(f"{empty}+"), re.compile(rf"({empty}\n)?")
        with self.cursor() as text:
            while text.at < len(text.buffer) or text.read_more():
                number = text.line
                end = text.reach(row if number >= first else _LINE)
                if end - text.at > MAX_RECORD_BYTES // 4 and size_of(text.buffer[text.at : end]) > MAX_RECORD_BYTES:
                    if row is not _LINE and text.buffer.find('"', text.at, end) >= 0:
                        raise Fault(number, f"{TOO_LARGE} Or close a quote that it opens.")
                    yield from [(number, Fault(number, TOO_LARGE))] * (number >= first)
                    text.skip_line()
                elif blank.fullmatch(text.buffer, text.at, end):
                    text.take(max(end, text.end_of(run)))
                    if max(number, text.line - 1) >= first:
                        yield number, Blank(max(1, text.line - max(number, first)))
                elif (line := text.take(end + 1)) and number >= first:  # files that were joined have marks inside
                    yield number, line if isinstance(line, Fault) else line.removesuffix("\n").removeprefix("\ufeff")

    def filled_lines(self, filler: str = "") -> Iterator[tuple[int, str | Fault]]:
        return ((number, line) for number, line in self.lines(filler=filler) if not isinstance(line, Blank))

    def head(self, filler: str = "") -> Head:
        """To tell a layout by. Lines that cannot be read are left out."""
        lines, size = Head(), 0
        for count, (number, line) in enumerate(self.filled_lines(filler), 1):
            if isinstance(line, str):
                lines.append((number, line))
                size += len(line)
            elif line.reason == TOO_LARGE:  # reading past it could take long
                break
            if count >= _HEAD_LINES or (count > 1 and size > _HEAD_CHARACTERS):
                break
        return lines

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        """A byte order mark beats `encoding`. Bad bytes are kept for `_fault_in`, so that only their record fails."""
        with self.binary() as file:
            head = file.peek(4)
            name = _encoding_of(head, self.encoding) if self.first_line == 1 else "utf-8"
            wide = codecs.lookup(name).name.startswith(("utf-16", "utf-32"))
            try:
                with io.TextIOWrapper(file, name, "layertap-mark" if wide else "surrogateescape") as text:
                    yield text
            except UnicodeError as error:
                reason = getattr(error, "reason", error)
                raise InputError(
                    f"{self.name} is not {name} text: {reason}. Check the file, and --encoding."
                ) from error


class Cursor:
    """A place in a text that is too large to hold. A reader looks ahead in `buffer`, from `at`, and then takes."""

    def __init__(self, text: io.TextIOWrapper, line: int) -> None:
        self._text = text
        self.buffer, self.at, self.line = "", 0, line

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

    def end_of(self, pattern: re.Pattern[str]) -> int:
        """In the buffer, from `at`."""
        return match.end() if (match := pattern.match(self.buffer, self.at)) else self.at

    def reach(self, pattern: re.Pattern[str]) -> int:
        """The same, after reading on until the match is whole, or too long for a record."""
        end = self.end_of(pattern)
        while end == len(self.buffer) and end - self.at <= MAX_RECORD_BYTES and self.read_more():
            end = self.end_of(pattern)
        return end

    def skip_line(self) -> None:
        """In bounded memory."""
        while (end := self.end_of(_LINE)) == len(self.buffer):
            self.at = end
            if not self.read_more():
                return
        self.at, self.line = end + 1, self.line + 1


def _opened(file: Path | Spool | bytes) -> io.BufferedReader:
    if isinstance(file, bytes):
        return io.BufferedReader(io.BytesIO(file))
    return file.open("rb") if isinstance(file, Path) else file.open()


def _encoding_of(head: bytes, given: str | None) -> str:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), given or "utf-8")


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
    return Fault(line + text.count("\n", 0, place), reason)


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-8, cp1252 or latin-1.") from error
