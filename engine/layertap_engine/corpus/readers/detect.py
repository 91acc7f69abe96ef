"""Tell a file's format from its name, its first bytes and its first lines."""

import json
import re
from pathlib import PurePath

from layertap_engine.system.errors import InputError, log
from .columns import Columns
from .conll import has_tagged_sentences, looks_like_conll
from .conllu import looks_like_conllu
from .look_alikes import refuse_look_alikes, refuse_markup
from .sentences import is_in_sentences
from .source import Head, Source
from .trees import looks_like_trees
from .vertical import looks_vertical
from .workbook import is_workbook

_SUFFIXES = {
    "text": r"txt|text",
    "conllu": r"conllup?|cupt",
    "conll": r"(\w+_)?conll(x|\d+)?|bio|iob2?",
    "vrt": r"vrt|vert",
    "trees": r"mrg|ptb|penn|psd|trees?",
    "csv": r"csv",
    "tsv": r"tsv|tab",
    "xlsx": r"xls[xm]",
    "jsonl": r"jsonl|ndjson",
    "json": r"json",
    "parquet": r"parquet|pq",
    "arrow": r"arrow|feather|ipc",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_START = 1 << 16


def format_by_name(name: str) -> str | None:
    path = PurePath(name.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if re.fullmatch(suffixes, suffix[1:])), None)


def detect_format(source: Source, columns: Columns, *, prose: bool = False) -> str:
    """`prose` says that a flag for plain text was given."""
    named = format_by_name(source.name)
    if binary := _by_first_bytes(source, named):
        return binary
    if named in ("conllu", "vrt", "trees", "parquet", "arrow"):
        return named
    head = source.head()
    if named in (None, "text"):
        if kind := "vrt" if looks_vertical(head) else "trees" if looks_like_trees(head) else None:
            log.info("%s is read as --input-format %s.", source.name, kind)
            return kind
        refuse_markup(head, source.name)
    if prose and named in (None, "text") and not columns.names:
        refuse_look_alikes(head, source.name, by_line=False)
        return "text"
    if kind := _kind_of_json(source, head, named):
        return kind
    if columns.by_shape:
        return "csv" if named == "csv" else "tsv"
    if columns.group_by and named != "conll":  # only a table's rows are grouped
        return "tsv" if named == "tsv" or columns.names else "csv"
    if looks_like_conllu(head):
        return "conllu"
    if named != "csv" and (looks_like_conll(head) or _names_a_word_column(head, columns)):
        return "conll"
    if named == "tsv" and not (columns.names or columns.text or columns.pair) and has_tagged_sentences(head):
        return "conll"
    if named not in (None, "text"):
        return "csv" if named == "xlsx" else named
    if columns.names:
        return "tsv"
    if columns.text or columns.pair or columns.group_by is not None or _has_header(head):
        return "csv"
    refuse_look_alikes(head, source.name)
    return "text"


def _by_first_bytes(source: Source, named: str | None) -> str | None:
    with source.binary() as file:
        magic = file.read(8)
    if re.match(rb"PAR1[\x00-\x1f]", magic):
        return "parquet"
    if magic.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if magic.startswith(b"PK\x03\x04") and (named == "xlsx" or is_workbook(source)):
        return "xlsx"
    if magic.startswith((b"PK\x03\x04", b"%PDF-", b"\xd0\xcf\x11\xe0")):
        raise InputError(
            f"{source.name} is a zip archive, a document, or a workbook that is locked or not .xlsx. "
            "Unpack it, or save it as text, CSV or .xlsx."
        )
    return None


def _kind_of_json(source: Source, head: Head, named: str | None) -> str | None:
    """An array may be one line that is too long for `head`."""
    start, first = source.read(_START).lstrip("\ufeff \t\n"), head[0][1].strip() if head else ""
    if named == "jsonl":
        is_an_array = re.match(r"\[\s*[\[{\n]", start) or (len(head) < 2 and _lists_sentences(start))
        return "json" if is_an_array or first == "{" else "jsonl"
    if named == "json":
        return "jsonl" if len(head) > 1 and _is_json(first) else "json"
    if named in (None, "text") and first.startswith("{") and _is_json(first):
        return "jsonl"
    is_json = re.match(r'(\[\s*\{|\{[ \t]*\n)\s*"|\[\s*\[\s*"', start) or (
        len(head) == 1 and _lists_sentences(start) and _is_json(first)
    )
    return "json" if named in (None, "text") and is_json else None


def _lists_sentences(start: str) -> bool:
    """And not one sentence's words."""
    strings = re.findall(r'"(?:[^"\\]++|\\.)*+"?', start)
    return start.startswith("[") and 2 * sum(" " in one for one in strings) >= max(1, len(strings))


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _names_a_word_column(head: Head, columns: Columns) -> bool:
    names = {name.casefold() for name in columns.names}
    is_for_words = names & {"word", "form", "token", "words", "tokens"} and not names & {"text", "sentence"}
    is_spaced = not any("\t" in line or "," in line for _, line in head)
    return bool(is_for_words) and not columns.text and (is_in_sentences(head) or is_spaced)


def _has_header(head: Head) -> bool:
    first = next((line.strip() for _, line in head if not line.startswith("# ")), "")
    cells = first.split("\t") if "\t" in first else re.split("[,;]", first) if " " not in first else []
    return len(cells) > 1 and bool({"text", "sentence"} & {one.strip('"').lower() for one in cells})
