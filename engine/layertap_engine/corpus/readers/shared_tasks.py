"""Read CoNLL-2009 and CoNLL-2012, whose sentences have one more column for each predicate."""

import re
from collections.abc import Iterator, Sequence

from layertap_engine.corpus.record import Fault, Record
from .conllu import parse_label
from .sentences import Sentence
from .source import Head

_2009 = ("lemma", "plemma", "pos", "ppos", "feat", "pfeat", "head", "phead", "deprel", "pdeprel", "fillpred", "pred")
_2012 = ("pos", "parse", "predicate", "frameset", "sense", "speaker", "ner")
_LINE_2009 = re.compile(r"\d+(\t[^\t]+){7}(\t(\d+|_)){2}(\t[^\t]+){2}\t[Y_]\t.+")
_LINE_2012 = re.compile(r"\S+\s+\d+\s+\d+\s+\S+\s+\S+\s+(\S*\*\S*|[-_])(\s+\S+){5}\s.+")


def is_2009(head: Head) -> bool:
    return bool(_LINE_2009.fullmatch(_first_word(head)))


def is_2012(head: Head) -> bool:
    return bool(_LINE_2012.fullmatch(_first_word(head)))


def _first_word(head: Head) -> str:
    return next((line.strip()[:2000] for _, line in head if not line.startswith("#")), "")


def parse_2009(sentence: Sentence) -> Record | None:
    if not (rows := _rows(sentence, "\t", least=14, counter=0, first=1)):
        return None
    names = [*_2009, *(f"apred_{number}" for number in range(1, len(rows[0][1]) - 13))]
    labels = {
        name: [parse_label(name, fields[place], len(rows), number) for number, fields in rows]
        for place, name in enumerate(names, 2)
    }
    return Record([fields[1] for _, fields in rows], rows[0][0], labels=labels)


def parse_2012(sentence: Sentence) -> Record | None:
    if not (rows := _rows(sentence, None, least=12, counter=2, first=0)):
        return None
    documents, parts, _, words, *columns = zip(*(fields for _, fields in rows), strict=True)
    names = [*_2012, *(f"arg_{number}" for number in range(1, len(columns) - 7)), "coref"]
    labels = {
        name: list(_as_bio(fields))
        if name == "ner" or name.startswith("arg_")
        else [None if one in ("-", "_") else one for one in fields]
        for name, fields in zip(names, columns, strict=True)
    }
    return Record(words, rows[0][0], {"document": documents[0], "part": parts[0]}, labels)


def _rows(
    sentence: Sentence, separator: str | None, least: int, counter: int, first: int
) -> list[tuple[int, list[str]]]:
    """The column `counter` numbers the words, from `first`."""
    rows = [(number, line.strip().split(separator)) for number, line in sentence if not line.startswith("#")]
    for due, (number, fields) in enumerate(rows, first):
        if len(fields) != (width := max(least, len(rows[0][1]))):
            raise Fault(
                number, f"has {len(fields)} columns, and its sentence needs {width}. Give each word all of them."
            )
        if fields[counter] != str(due):
            raise Fault(
                number,
                f"has the word number {fields[counter]!r:.30} where {due} is due. Put a blank line between sentences.",
            )
    return rows


def _as_bio(brackets: Sequence[str]) -> Iterator[str]:
    """`(PERSON*` and `*)` become B-PERSON and I-PERSON. Of nested spans, the outer one counts."""
    depth, label = 0, ""
    for field in brackets:
        if depth > 0:
            yield f"I-{label}"
        elif opening := re.match(r"\(([^()*]+)", field):
            depth, label = 0, opening[1]
            yield f"B-{label}"
        else:
            yield "O"
        depth += field.count("(") - field.count(")")
