"""A corpus in files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from layertap_engine.corpus.conllu import looks_like_conllu, read_conllu
from layertap_engine.corpus.lines import DECOMPRESSORS, check_encoding, read_lines
from layertap_engine.corpus.record import Record
from layertap_engine.errors import InputError
from layertap_engine.options import InputFormat, check_choice

PathLike = str | os.PathLike[str]

# Reading these as lines of text would feed the model their markup.
_STRUCTURED = {".arrow", ".conll", ".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv", ".xlsx", ".zip", ".zst"}


@dataclass(frozen=True)
class InputFile:
    """A file, and how it is read."""

    path: str
    format: str
    encoding: str | None
    sha256: str


class FileCorpus:
    """The records of some files, in order."""

    def __init__(self, paths: Sequence[PathLike], input_format: InputFormat, encoding: str | None) -> None:
        check_choice("input-format", input_format, InputFormat)
        check_encoding(encoding)
        if not paths:
            raise InputError("No input was given. Name a text or CoNLL-U file.")
        self.inputs = tuple(_describe(Path(path).expanduser(), input_format, encoding) for path in paths)
        self.blank_lines = 0
        """How many blank lines of plain text have been passed over."""

    def __iter__(self) -> Iterator[Record]:
        self.blank_lines = 0
        for file in self.inputs:
            lines = read_lines(Path(file.path), file.encoding)
            source = os.fsencode(file.path).decode(errors="replace")
            records = read_conllu(lines, source) if file.format == "conllu" else self._read_text(lines, source)
            if (first := next(records, None)) is None:
                raise InputError(f"{file.path} holds no text. Leave it out, or check that it is the right file.")
            yield from chain([first], records)

    def _read_text(self, lines: Iterator[tuple[int, str]], source: str) -> Iterator[Record]:
        for number, line in lines:
            if line.strip():
                yield Record(line, source, number)
            else:
                self.blank_lines += 1


def _describe(path: Path, input_format: InputFormat, encoding: str | None) -> InputFile:
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Name text or CoNLL-U files.")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return InputFile(str(path), _detect(path, encoding) if input_format == "auto" else input_format, encoding, digest)


def _detect(path: Path, encoding: str | None) -> str:
    suffix = (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
    if suffix == ".conllu":
        return "conllu"
    if suffix == ".conll" or suffix not in _STRUCTURED:
        head = (line for _, line in islice(read_lines(path, encoding), 100))
        if looks_like_conllu(next((line for line in head if line.strip() and not line.startswith("#")), "")):
            return "conllu"
    if suffix in _STRUCTURED:
        raise InputError(
            f"{path} is a {suffix} file, and layertap reads plain text and CoNLL-U. "
            "Convert it, or take each line as it is with --input-format text."
        )
    return "text"
