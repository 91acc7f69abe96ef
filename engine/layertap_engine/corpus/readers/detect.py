"""Tell a file's format from its name, its first bytes and its first lines.

A file that would be read as plain text, but looks like something else, is refused with the flags that would read it.
"""

import csv
import json
import re
import shlex
from itertools import pairwise
from pathlib import PurePath

from layertap_engine.config.choices import find_name
from layertap_engine.system.errors import InputError, log
from .columns import WORD_NAMES, Columns
from .conll import Shape, has_tagged_sentences, looks_like_conll
from .conllu import looks_like_conllu
from .fasta import looks_like_fasta
from .messages import is_conversation
from .source import Head, Source
from .tables import example_names, example_text_column
from .text import is_in_sentences, looks_tagged
from .trees import looks_like_trees
from .vertical import looks_vertical
from .word_rows import refuse_running_text
from .workbook import is_workbook

_SUFFIXES = {
    "text": r"txt|text",
    "conllu": r"conllup?|cupt",
    "conll": r"(\w+_)?conll(x|\d+)?|bio|iob2?",
    "vrt": r"vrt|vert",
    "trees": r"mrg|ptb|penn|psd|trees?",
    "fasta": r"fasta|faa?",
    "csv": r"csv",
    "tsv": r"tsv|tab",
    "xlsx": r"xls[xm]",
    "jsonl": r"jsonl|ndjson",
    "json": r"json",
    "parquet": r"parquet|pq",
    "arrow": r"arrow|feather|ipc",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_BY_CONTENT = {"vrt": looks_vertical, "trees": looks_like_trees, "fasta": looks_like_fasta}
"""The formats that are recognised by their first lines, in a file whose name says nothing else."""
_START_CHARACTERS = 1 << 16

_LINES_TO_JUDGE = 200
_PROSE_REMEDY = "To read it as prose all the same, give --input-format text."
_MARKUP = {
    "HTML": r"(?i)<!DOCTYPE html|<html\b",
    "XML": r"<\?xml\b|<!DOCTYPE\b|<(?!s>)([A-Za-z][\w.:-]*+)"
    r"((\s[^<>]*)?>\n(<.*>(\n|\Z)){2}|\s+\w+=[\"'][^<>]*>(\n|<[^\0]*</\1>\Z))",
    "a Praat TextGrid": r'File type = "ooTextFile',
    "FASTQ": r"@.*\n[ACGTUN]{8,}\n\+",
    "RTF": r"\{\\rtf",
    "LaTeX": r"(%.*\n)*+\\documentclass\b",
    "subtitles": r"WEBVTT\b|\d+\n[\d:,.]+ --> ",
    "a CHAT transcript": r"@UTF8\n|@Begin\n",
    "ARFF": r"(?i)(%.*\n)*+@relation\b",
    "AMR": r"(#.*\n)*+\(\w+ / [\w-]+\s+:\w",
}
"""Patterns for how files of each kind begin."""


def format_by_name(name: str) -> str | None:
    """Return the format that a file's suffix stands for, ignoring a suffix of compression, or None."""
    path = PurePath(name.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if re.fullmatch(suffixes, suffix[1:])), None)


def detect_format(source: Source, columns: Columns, *, prose: bool = False) -> str:
    """Return the file's format. `prose` says that the user gave a flag that applies only to plain text."""
    named = format_by_name(source.name)
    if binary := _by_first_bytes(source, named):
        return binary
    if named in ("conllu", "vrt", "trees", "parquet", "arrow"):
        return named
    head = source.head()
    if named == "fasta":
        if not _is_persian(head):
            return named
        named = None
    if named in (None, "text"):
        if kind := next((kind for kind, looks_like in _BY_CONTENT.items() if looks_like(head)), None):
            log.info("%s is read as --input-format %s.", source.name, kind)
            return kind
        _refuse_markup(head, source.name)
    if prose and named in (None, "text") and not columns.names:
        _refuse_look_alikes(head, source.name, by_line=False)
        return "text"
    if json_format := _kind_of_json(source, head, named):
        return json_format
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
    _refuse_look_alikes(head, source.name)
    return "text"


def _by_first_bytes(source: Source, named: str | None) -> str | None:
    """Return the binary format that the file's first bytes show, or None. Archives and documents are refused."""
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


def _is_persian(head: Head) -> bool:
    """Return whether a file is Persian text. In parallel corpora, that has the suffix .fa too."""
    lines = [line for _, line in head]
    return not any(line.startswith(">") for line in lines) and bool(re.search("[\u0600-\u06ff]", "".join(lines)))


def _kind_of_json(source: Source, head: Head, named: str | None) -> str | None:
    """Return "json" or "jsonl", or None if the file is neither."""
    start = source.read(_START_CHARACTERS).lstrip(" \t\n")  # An array may be one line that is too long for `head`.
    first = head[0][1].strip() if head else ""
    if named == "jsonl":
        if first.startswith("[") and _is_json(first) and is_conversation(json.loads(first)):
            return "jsonl"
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
    """Return whether JSON text begins an array of sentences, and not of one sentence's words."""
    strings = re.findall(r'"(?:[^"\\]++|\\.)*+"?', start)
    return start.startswith("[") and 2 * sum(" " in one for one in strings) >= max(1, len(strings))


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _names_a_word_column(head: Head, columns: Columns) -> bool:
    """Return whether --columns names a column of words, and the file is laid out with a word on each line."""
    names = {name.casefold() for name in columns.names}
    is_for_words = names & {"word", "form", "token", "words", "tokens"} and not names & {"text", "sentence"}
    is_spaced = not any("\t" in line or "," in line for _, line in head)
    return bool(is_for_words) and not columns.text and (is_in_sentences(head) or is_spaced)


def _has_header(head: Head) -> bool:
    """Return whether the first line looks like a table's header with a column of texts."""
    first = next((line.strip() for _, line in head if not line.startswith("# ")), "")
    if " " in first and "\t" not in first:
        return False
    cells = first.split("\t") if "\t" in first else re.split("[,;]", first)
    return len(cells) > 1 and bool({"text", "sentence"} & {one.strip('"').lower() for one in cells})


def _refuse_markup(head: Head, source: str) -> None:
    """Refuse a file in a format that layertap does not read, such as HTML."""
    start = "\n".join(line[:2000].strip() for _, line in head[:_LINES_TO_JUDGE])
    if kind := next((kind for kind, pattern in _MARKUP.items() if re.match(pattern, start)), None):
        raise InputError(
            f"{source} is {kind}, which layertap does not read. Save its texts as plain text, JSON Lines or a table. "
            + _PROSE_REMEDY
        )


def _refuse_look_alikes(head: Head, source: str, *, by_line: bool = True) -> None:
    """Refuse a file that looks like tagged words or a table, or like wrapped paragraphs if it is read `by_line`."""
    head = [(number, line[:5000]) for number, line in head if not line.startswith("#") or "\t" in line][
        :_LINES_TO_JUDGE
    ]
    rows = _as_table([line for _, line in head if not line.startswith("#")])
    if rows and not is_in_sentences(head):
        _refuse_word_rows(rows, source)
    if looks_tagged(head):
        like, flags = "word/TAG", "--input-format tagged"
    elif _looks_like_columns(head):
        like, flags = "a word on each line", "--input-format conll"
    elif rows:
        named = example_text_column(rows)
        like, flags = "a table", f"--text-column {shlex.quote(named)}" if named else f"--columns {example_names(rows)}"
    elif by_line and _looks_wrapped(head):
        like, flags = "wrapped paragraphs", "--records sentence"
    else:
        return
    raise InputError(f"{source} looks like {like}. If it is, give {flags}. {_PROSE_REMEDY}")


def _refuse_word_rows(rows: list[list[str]], source: str) -> None:
    """Refuse a table of running words. It needs its own message, since --text-column alone would not read it well."""
    usual = next(filter(None, (find_name(name, rows[0]) for name in WORD_NAMES)), None)
    if word := usual or example_text_column(rows):
        named = [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]
        refuse_running_text(named, word, source, "" if usual else f"--text-column {shlex.quote(word)} ")


def _looks_like_columns(head: Head) -> bool:
    """Return whether the file seems to have a word on each line, as CoNLL files do."""
    shape = Shape(head)
    rows = [row for row in shape.rows if len(row) == shape.width and " " not in row[0] + row[-1]]
    if len(rows) < max(2, 0.8 * len(shape.rows)) or 2 * sum(" " in "".join(row) for row in rows) > len(rows):
        return False
    in_sentences, tags = is_in_sentences(head), [row[-1] for row in rows]
    if shape.width > 1 and 2 * sum(map(str.isupper, tags)) > len(rows):
        return shape.has_tabs or in_sentences or len(set(tags)) < 0.7 * len(tags)
    if not in_sentences or shape.has_tabs or shape.is_numbered:
        return in_sentences
    # Lists and verses come in groups too, but theirs do not end in a line that is just a full stop.
    last_words = [line.split()[0] for (number, line), (following, _) in pairwise(head) if following > number + 1]
    return shape.width <= 2 and 2 * sum(not any(map(str.isalnum, word)) for word in last_words) >= len(last_words)


def _as_table(lines: list[str]) -> list[list[str]]:
    """Return the lines' cells if they look like a table, and otherwise no rows.

    Prose has commas too, but a space follows them. A table also has some column of codes or numbers.
    """
    if len(lines) > 1 and sum("\t" in line.strip() for line in lines) >= 0.8 * len(lines):
        return [line.split("\t") for line in lines]
    for separator in ",;|":
        rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
        tight = (len(row) == len(rows[0]) > 1 and not any(cell[:1] == " " for cell in row) for row in rows)
        codes = (all(cell.isascii() and " " not in cell for cell in cells[1:]) for cells in zip(*rows, strict=False))
        if len(rows) > 1 and sum(tight) >= 0.8 * len(rows) and any(codes):
            return rows
    return []


def _looks_wrapped(head: Head) -> bool:
    """Return whether most lines inside a paragraph run nearly to one margin, and stop within a sentence."""
    inner = [line.rstrip() for (number, line), (following, _) in pairwise(head) if following == number + 1]
    if len(inner) < 5 or (margin := max(map(len, inner))) > 120:
        return False
    if 2 * sum(line[:1].islower() for line in inner) < len(inner) - 2:  # a line of verse begins with a capital
        return False
    broken = sum(len(line) > 0.75 * margin and (line[-1].isalpha() or line[-1] == ",") for line in inner)
    return (
        broken > 0.6 * len(inner) and sum(bool(re.search(r"[a-z]\. +[A-Z]", line)) for line in inner) > len(inner) / 9
    )
