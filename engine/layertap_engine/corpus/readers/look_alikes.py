"""Refuse a file that is about to be read as lines of prose, and looks like something else."""

import csv
import re
import shlex
from itertools import pairwise

from layertap_engine.config.names import find_name
from layertap_engine.system.errors import InputError
from .columns import WORD_NAMES
from .conll import Shape
from .sentences import is_in_sentences
from .source import Head
from .tables import example_names, example_text_column
from .tagged import looks_tagged
from .word_rows import refuse_running_text

_LINES = 200
_AS_PROSE = "To read it as prose all the same, give --input-format text."
_MARKUP = {
    "HTML": r"(?i)<!DOCTYPE html|<html\b",
    "XML": r"<\?xml\b|<!DOCTYPE\b|<(?!s>)([A-Za-z][\w.:-]*+)"
    r"((\s[^<>]*)?>\n(<.*>(\n|\Z)){2}|\s+\w+=[\"'][^<>]*>(\n|<[^\0]*</\1>\Z))",
    "a Praat TextGrid": r'File type = "ooTextFile',
    "FASTA": r">.*\n(?:[A-Z*\n-]+\n>.*\n[A-Z*-]+|(?!(?:(..)\1))[A-Z*-]{10,}|[ACGTUNacgtun]{10,})(\n|\Z)",
    "FASTQ": r"@.*\n[ACGTUN]{8,}\n\+",
    "RTF": r"\{\\rtf",
    "LaTeX": r"(%.*\n)*+\\documentclass\b",
    "subtitles": r"WEBVTT\b|\d+\n[\d:,.]+ --> ",
    "a CHAT transcript": r"@UTF8\n|@Begin\n",
    "ARFF": r"(?i)(%.*\n)*+@relation\b",
    "AMR": r"(#.*\n)*+\(\w+ / [\w-]+\s+:\w",
}
"""How files of each kind begin."""


def refuse_markup(head: Head, source: str) -> None:
    start = "\n".join(line[:2000].strip() for _, line in head[:_LINES])
    if kind := next((kind for kind, pattern in _MARKUP.items() if re.match(pattern, start)), None):
        raise InputError(
            f"{source} is {kind}, which layertap does not read. Save its texts as plain text, JSON Lines or a table. "
            + _AS_PROSE
        )


def refuse_look_alikes(head: Head, source: str, *, by_line: bool = True) -> None:
    head = [(number, line[:5000]) for number, line in head if not line.startswith("#") or "\t" in line][:_LINES]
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
    raise InputError(f"{source} looks like {like}. If it is, give {flags}. {_AS_PROSE}")


def _refuse_word_rows(rows: list[list[str]], source: str) -> None:
    """A table of running words is never prose, and naming its column alone would not read it rightly either."""
    usual = next(filter(None, (find_name(name, rows[0]) for name in WORD_NAMES)), None)
    if word := usual or example_text_column(rows):
        named = [dict(zip(rows[0], row, strict=False)) for row in rows[1:]]
        refuse_running_text(named, word, source, "" if usual else f"--text-column {shlex.quote(word)} ")


def _looks_like_columns(head: Head) -> bool:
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
    """Prose has commas too, but a space follows them. And a table has some column of codes or numbers."""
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
    """Most lines that another follows run nearly to one margin, and stop within a sentence."""
    inner = [line.rstrip() for (number, line), (following, _) in pairwise(head) if following == number + 1]
    if len(inner) < 5 or (margin := max(map(len, inner))) > 120:
        return False
    if 2 * sum(line[:1].islower() for line in inner) < len(inner) - 2:  # a line of verse begins with a capital
        return False
    broken = sum(len(line) > 0.75 * margin and (line[-1].isalpha() or line[-1] == ",") for line in inner)
    return (
        broken > 0.6 * len(inner) and sum(bool(re.search(r"[a-z]\. +[A-Z]", line)) for line in inner) > len(inner) / 9
    )
