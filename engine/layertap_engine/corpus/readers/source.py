"""Open a file, which may be compressed, as bytes or as lines of text.

No other module decodes a user's file, or knows about byte order marks.
"""

import codecs
import io
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import PathLike
from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, is_too_large
from layertap_engine.corpus.values import strings_of
from layertap_engine.storage.client import download
from layertap_engine.storage.locations import locate, without_secrets
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_kernels.arrays import Bytes
from layertap_kernels.utf8 import contains

_BOM = "\ufeff"
_ENCODING_BY_BOM = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
SPACES = rf"\s{_BOM}"
"""What counts as white space, for a character class. Files that were concatenated have byte order marks inside."""

_NUL = "holds a NUL character. Remove it or, if the file is UTF-16, give --encoding utf-16-le."
_UNDECODED = "is not {} text. Name the file's encoding with --encoding, such as cp1252."
_HEAD_LINES = 1000
_HEAD_CHARACTERS = 1 << 18
_SPOOL_BYTES = 1 << 16

RawLines = Iterator[tuple[int, str]]
"""Lines with their numbers, before any check. They still have their line endings."""
NumberedLines = Iterator[tuple[int, str | Fault | Blank]]
Head = list[tuple[int, str]]
"""A file's first lines that are not blank, with their numbers."""


@dataclass(frozen=True)
class Source:
    """A file that can be read from its start any number of times."""

    file: "Path | Spool | bytes"
    name: str
    """What the file is called in messages and in the store."""
    encoding: str | None = None
    sheet: str | None = None
    """The sheet to read, if the file is a workbook."""
    split: str | None = None
    """The split that the file belongs to, if it is part of a saved `DatasetDict`."""
    first_line: int = 1
    is_cut: bool = False
    """Whether `file` holds whole records that were cut from the named file. Those are uncompressed UTF-8."""

    @classmethod
    def named(cls, name: PathLike, encoding: str | None = None, sheet: str | None = None) -> Self:
        """Return the source for a path or a URL. A URL is downloaded, and the copy lasts as long as the source."""
        place = locate(name)
        if isinstance(place, Path):
            return cls(place, os.fspath(name), encoding, sheet)
        folder = tempfile.TemporaryDirectory(prefix="layertap-")
        (copy, url), *others = download(place, Path(folder.name)).items()
        if others:
            raise InputError(f"{without_secrets(place)} matches several files. Name one.")
        source = cls(copy, url, encoding, sheet)
        weakref.finalize(source, folder.cleanup)
        return source

    @contextmanager
    def raw(self) -> Iterator[io.BufferedReader]:
        """Open the bytes as they are stored. A library's error while they are read becomes an `InputError`."""
        try:
            with _open(self.file) as file:
                yield file
        except (Fault, LayertapError):
            raise
        except Exception as error:  # Each decompressor, and each format's library, has its own exceptions.
            raise InputError(
                f"Cannot read {self.name}: {first_line(error)}. Check that the file is whole and readable."
            ) from error

    @contextmanager
    def binary(self, *, seekable: bool = False) -> Iterator[Any]:
        """Open the decompressed bytes. If they must be `seekable`, they are unpacked into a temporary file."""
        from xopen import xopen

        with self.raw() as file, ExitStack() as stack:
            plain: Any = file
            if not self.is_cut:
                # A download has lost its name, and xopen does not recognise pzstd's files by their content.
                plain = xopen(file, "rb", threads=0, format="zst" if self.name.endswith(".zst") else None)
            if seekable and plain is not file:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(plain, copy)
                copy.seek(0)
                plain = copy
            yield plain

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        """Open the text. Bad bytes become lone surrogates for `find_fault`, so that only their own record fails."""
        with self.binary() as file:
            encoding = self._encoding(file.peek(4))
            is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
            try:
                with io.TextIOWrapper(file, encoding, "surrogatepass" if is_wide else "surrogateescape") as text:
                    yield text
            except UnicodeError as error:
                reason = getattr(error, "reason", error)
                raise InputError(
                    f"{self.name} is not {encoding} text: {reason}. Check the file, and --encoding."
                ) from error

    def _encoding(self, start: bytes) -> str:
        """Return the encoding of a file that begins with `start`. A byte order mark overrides --encoding."""
        if self.is_cut:
            return "utf-8"
        marked = (encoding for mark, encoding in _ENCODING_BY_BOM.items() if start.startswith(mark))
        return next(marked, self.encoding or "utf-8")

    def is_utf8(self, start: bytes) -> bool:
        """Return whether the file is read as UTF-8, given its first decompressed bytes."""
        return codecs.lookup(self._encoding(start)).name == "utf-8"

    def read(self, count: int = -1) -> str:
        """Return the first `count` characters, or the whole text. The caller must check the whole for bad bytes."""
        with self.text() as text:
            if count > 0:
                text.reconfigure(errors="replace")
            return text.read(count).lstrip(_BOM)

    def lines(
        self, first: int = 1, filler: str = "", join: Callable[[RawLines], RawLines] | None = None
    ) -> NumberedLines:
        """Yield the lines from number `first` on, without their endings. Only LF, CRLF and CR end a line.

        A line with only white space and characters of `filler` is blank, and a run of those is one `Blank`. A line that
        cannot be read is a `Fault`. `join` may merge lines before they are checked, as a row of CSV needs.
        """
        is_blank = re.compile(f"[{SPACES}{re.escape(filler)}]*+").fullmatch
        blanks = first_blank = 0
        with self.text() as text:
            encoding = text.encoding
            lines = _raw_lines(text, self.first_line, first)
            for number, line in join(lines) if join else lines:
                line = line.removesuffix("\n")
                too_large = is_too_large(line)
                if is_blank(line) and not too_large:
                    first_blank = first_blank if blanks else number
                    blanks += 1
                    continue
                if blanks:
                    yield first_blank, Blank(blanks)
                    blanks = 0
                fault = Fault(number, TOO_LARGE) if too_large else find_fault(line, number, encoding)
                yield number, fault or line.removeprefix(_BOM)
        if blanks:
            yield first_blank, Blank(blanks)

    def filled_lines(self, filler: str = "") -> Iterator[tuple[int, str | Fault]]:
        """Yield the lines that are not blank."""
        return ((number, line) for number, line in self.lines(filler=filler) if not isinstance(line, Blank))

    def head(self, filler: str = "") -> Head:
        """Return the first lines, from which a file's layout is guessed. Lines that cannot be read are left out."""
        lines: Head = []
        size = 0
        for count, (number, line) in enumerate(self.filled_lines(filler), 1):
            if isinstance(line, str):
                lines.append((number, line))
                size += len(line)
            elif line.reason == TOO_LARGE:  # Reading past it could take long.
                break
            if count >= _HEAD_LINES or (count > 1 and size > _HEAD_CHARACTERS):
                break
        return lines

    def clean_utf8(self) -> Bytes | None:
        """Return the bytes of a source that was cut into memory, with every line ended by LF, for kernels to parse.

        Returns None if `lines` might find a fault in them, or a byte order mark after the start.
        """
        if not (self.is_cut and isinstance(self.file, bytes)):
            return None
        data = self.file.removeprefix(codecs.BOM_UTF8)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not data.endswith(b"\n"):
            data += b"\n"
        values = np.frombuffer(data, np.uint8)
        try:
            strings_of(values, np.array([0, len(data)])).validate(full=True)
        except pa.ArrowInvalid:
            return None
        has_nul = values.min() == 0
        return None if has_nul or len(data) > MAX_RECORD_BYTES or contains(values, _BOM) else values


def _open(file: "Path | Spool | bytes") -> io.BufferedReader:
    if isinstance(file, bytes):
        return io.BufferedReader(io.BytesIO(file))
    return file.open("rb") if isinstance(file, Path) else file.open()


def _raw_lines(text: io.TextIOWrapper, number: int, first: int) -> RawLines:
    """Yield the lines from `first` on, counting from `number`. An overlong line is cut off just past the limit."""
    try:
        while line := text.readline(MAX_RECORD_BYTES + 1):
            if number >= first:
                yield number, line
            while line and line[-1] != "\n":
                line = text.readline(MAX_RECORD_BYTES)
            number += 1
    except UnicodeDecodeError as error:
        if len(error.object) >= 4:
            raise
        # The file ends within a character of UTF-16 or UTF-32. That spoils the last line, as a bad byte would.
        yield number, "\udcff"


def find_fault(text: str, line: int, encoding: str) -> Fault | None:
    """Return the fault for the first NUL or undecodable byte in `text`, which starts on `line`."""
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
    """Refuse an --encoding that Python does not know as a text encoding."""
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise InputError(f"Unknown --encoding {encoding!r}. Use a name such as utf-8, cp1252 or latin-1.") from error


class Spool:
    """A pipe that can be read more than once, because it is copied into a file.

    It is copied only as far as it has been read, so that an endless record can be refused.
    """

    def __init__(self, stream: IO[bytes], copy: IO[bytes], already_read: bytes = b"") -> None:
        self._stream, self._copy = stream, copy
        self._size = copy.write(already_read)
        self._has_ended = False

    def open(self) -> io.BufferedReader:
        """Return a reader that begins at the start. Several may be open at once."""
        return io.BufferedReader(_SpoolReader(self), _SPOOL_BYTES)

    def fill(self, size: float = float("inf")) -> int:
        """Copy until there are `size` bytes or the stream ends, and return how many there are."""
        self._copy.seek(self._size)
        while self._size < size and not self._has_ended:
            more = self._stream.read(_SPOOL_BYTES)
            self._size += self._copy.write(more)
            self._has_ended = not more
        return self._size

    def read(self, start: int, count: int) -> bytes:
        self.fill(start + count)
        self._copy.seek(start)
        return self._copy.read(count)


class _SpoolReader(io.RawIOBase):
    """One reader's position in a `Spool`."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._at = spool, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._spool.fill()
        elif whence == io.SEEK_CUR:
            offset += self._at
        if offset < 0:
            raise OSError("it is too short")
        self._at = offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._spool.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
