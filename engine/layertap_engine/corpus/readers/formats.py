"""Tell a file's format from its name and its first bytes, and read it."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath

from layertap_engine.corpus.record import Fault, Item, Record
from layertap_engine.system.errors import InputError, log
from .columnar import read_columnar
from .conll import looks_like_columns, read_conll
from .conllu import looks_like_conllu, read_conllu
from .delimited import read_delimited
from .fields import Columns, Row, read_fields
from .jsons import read_json, read_json_lines
from .source import Source

_SUFFIXES = {
    "text": (".txt", ".text"),
    "conllu": (".conllu",),
    "conll": (".conll", ".bio", ".iob", ".iob2"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson"),
    "json": (".json",),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_HEAD = 1 << 16


def format_by_name(name: str) -> str | None:
    path = PurePath(name.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def detect_format(source: Source, columns: Columns) -> str:
    with source.binary() as file:
        magic = file.read(8)
    if re.match(rb"PAR1[\x00-\x1f]", magic):
        return "parquet"
    if magic.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if magic.startswith((b"PK\x03\x04", b"%PDF-", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"{source.name} is a zip archive, a workbook or a document. Unpack it, or save it as CSV or text."
        )
    named = format_by_name(source.name)
    if named in ("conllu", "parquet", "arrow"):
        return named
    head = source.read(_HEAD)
    whole = head.removeprefix("\ufeff").split("\n")[: None if len(head) < _HEAD else -1]
    lines = list(filter(str.strip, whole[:100]))
    first = lines[0].strip() if lines else head.strip()
    opens_an_array = re.match(r"[\s\ufeff]*\[\s*(\{|\n)", head) or first == "["
    if named == "jsonl":
        return "json" if opens_an_array or first == "{" else "jsonl"
    if named == "json":
        return "jsonl" if len(lines) > 1 and _is_json(first) else "json"
    if looks_like_conllu(next((line for line in lines if not line.startswith("#")), "")):
        return "conllu"
    if named != "csv" and (first.startswith("-DOCSTART-") or looks_like_columns(lines)):
        return "conll"
    if named not in (None, "text"):
        return named
    if first.startswith("{") and _is_json(first):
        return "jsonl"
    if re.match(r'[\s\ufeff]*\[\s*\{\s*"', head):
        return "json"
    cells = first.split("\t") if "\t" in first else re.split("[,;]", first) if " " not in first else []
    has_header = len(cells) > 1 and {"text", "sentence"} & {one.strip('"').lower() for one in cells}
    if columns.text or columns.pair or has_header:
        return "csv"
    if len(lines) > 1 and all("\t" in line.strip() for line in lines):
        log.warning(
            "%s is read as plain text, tabs and all. For a table, give --input-format tsv or conll.", source.name
        )
    return "text"


def read_file(source: Source, file_format: str, columns: Columns) -> Iterator[Item]:
    if file_format in ("text", "conllu", "conll") and (columns.pair or (columns.text and file_format != "conll")):
        flag = "--pair-column" if columns.pair else "--text-column"
        raise InputError(f"{source.name} is read as {file_format}, which has no column names. Leave out {flag}.")
    match file_format:
        case "text":
            return _read_text(source)
        case "conllu":
            return read_conllu(source)
        case "conll":
            return read_conll(source, columns.text)
    return read_fields(read_rows(source, file_format, columns), source.name, columns)


def read_rows(source: Source, file_format: str, columns: Columns) -> Iterator[Row]:
    """Of a format that has named fields."""
    match file_format:
        case "jsonl":
            return read_json_lines(source)
        case "json":
            return read_json(source)
        case "parquet" | "arrow":
            return read_columnar(source, parquet=file_format == "parquet")
    return read_delimited(source, "," if file_format == "csv" else "\t", columns)


def _read_text(source: Source) -> Iterator[Item]:
    for number, line in source.lines():
        yield line if isinstance(line, Fault) else Record(line, number) if line.strip() else None


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
