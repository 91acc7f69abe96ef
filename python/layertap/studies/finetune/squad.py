"""Read questions in SQuAD's format."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from layertap_engine.config.choices import Inputs
from layertap_engine.config.flags import CorpusFlags
from layertap_engine.corpus.paths import expand, names_files
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.detect import detect_format
from layertap_engine.corpus.readers.formats import read_rows
from layertap_engine.corpus.readers.objects import read_objects
from layertap_engine.corpus.readers.rows import Row, check_value
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Blank, Fault
from layertap_engine.storage.locations import locate
from layertap_engine.system.errors import InputError, log

_SHAPE = (
    "Without --target, the corpus must be in SQuAD's format: its nested JSON, or rows of question, context and "
    "answers. To classify or to tag, name the labels' column with --target."
)


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each one's start in the context, and its text. Empty if there is no answer."""


def read_questions(inputs: Inputs, flags: CorpusFlags) -> list[Question]:
    if given_flags := flags.changed(["text_column", "pair_column", "columns", "sheet"]):
        raise InputError(f"Questions have fixed columns, so --{given_flags[0]} does not apply. {_SHAPE}")
    given: Any = [locate(inputs)] if isinstance(inputs, str | os.PathLike) else inputs
    with ExitStack() as stack:
        files = expand(given if names_files(given) else (), stack)
        sources = [Source(file.path, file.url or str(file.path), flags.encoding) for file in files]
        tables = [(source.name, _rows(source, flags)) for source in sources]
        return _questions_in(tables or [("The corpus", read_objects(given))], flags)


def _questions_in(tables: list[tuple[str, Iterator[Row]]], flags: CorpusFlags) -> list[Question]:
    questions, faults = [], []
    for name, rows in tables:
        try:
            for number, row in enumerate((row for row in rows if not isinstance(row, Blank)), 1):
                try:
                    questions.append(_question(row))
                except ValueError as error:
                    faults.append(f"{name}, question {number}{error}")
                    if flags.on_error == "stop":
                        raise InputError(faults[0]) from None
        except Fault as fault:
            raise InputError(f"{name}, line {fault.line} {fault.reason}") from None
    if not questions:
        raise InputError(f"No question can be read. {faults[0] if faults else _SHAPE}")
    if faults:
        log.warning("Skipped %d bad questions. The first: %s", len(faults), faults[0])
    return questions


def _rows(source: Source, flags: CorpusFlags) -> Iterator[Row]:
    if flags.input_format in ("auto", "json") and not source.name.endswith((".parquet", ".arrow")):
        head = source.read(1 << 16)
        if head.lstrip().startswith("{") and '"paragraphs"' in head:
            yield from _nested(source.read(), source.name)
            return
    columns = Columns()
    file_format = detect_format(source, columns) if flags.input_format == "auto" else flags.input_format
    if file_format not in ("jsonl", "json", "parquet", "arrow"):
        raise InputError(f"{source.name} is read as {file_format}. {_SHAPE}")
    yield from read_rows(source, file_format, columns)


def _nested(text: str, name: str) -> list[Row]:
    try:
        paragraphs = [paragraph for article in json.loads(text)["data"] for paragraph in article["paragraphs"]]
        return [(0, asked | {"context": one.get("context")}) for one in paragraphs for asked in one["qas"]]
    except json.JSONDecodeError as error:
        raise Fault(error.lineno, f"is not valid JSON: {error.msg}. Check that the file is whole.") from None
    except (KeyError, TypeError, RecursionError) as error:
        raise InputError(f'{name} is not nested as SQuAD is. It needs "data", "paragraphs" and then "qas".') from error


def _question(row: tuple[int, Any] | Fault) -> Question:
    """A `ValueError` holds the rest of a sentence that starts with the question's number."""
    if isinstance(row, Fault):
        raise ValueError(f", in line {row.line}, {row.reason}")
    fields = row[1] if isinstance(row[1], dict) else {}
    with_id = f" (id {fields['id']!s:.40})" if "id" in fields else ""
    for name in ("question", "context", "answers"):
        if not isinstance(fields.get(name), list | dict if name == "answers" else str):
            raise ValueError(f'{with_id} has no "{name}". {_SHAPE}')
    text, context, answers = fields["question"].strip(), fields["context"], fields["answers"]
    if check_value(text + context, 0) or "\0" in text + context:
        raise ValueError(f"{with_id} holds something that is not text. Check --encoding, or use --on-error skip.")
    try:
        if isinstance(answers, dict):  # as in the datasets library
            pairs = list(zip(answers["answer_start"], answers["text"], strict=True))
        else:
            pairs = [(one["answer_start"], one["text"]) for one in answers]
        pairs = [(int(start), answer) for start, answer in pairs if answer.strip()]
    except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
        raise ValueError(
            f"{with_id} has the answers {answers!r:.60}. Give each a text, and a number as answer_start."
        ) from None
    for start, answer in pairs:
        if start < 0 or not context.startswith(answer, start):
            found = context[max(0, start) :][: len(answer)]
            raise ValueError(
                f"{with_id} has the answer {answer!r:.40}, and {found!r:.40} at its answer_start. "
                "Mend it, or use --on-error skip."
            )
    return Question(text, context, tuple(pairs))
