"""Make blocks straight from a piece of plain text or CoNLL-U, with no step in Python for each record.

They are those that the readers and `blocks_of` would give. Wherever that is in doubt, the piece is left to them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Bytes, Ints
from layertap_kernels.conllu import FORM, HEAD, Fields, find_fields, is_underscore
from layertap_kernels.ragged import offsets_of, owners
from layertap_kernels.utf8 import SPACE, STARTS, Kinds, contains, gather
from .block import BLOCK_CHARACTERS, RECORD_CHARACTERS, column_name, nested
from .inputs import FileInput
from .readers.conllu import LABELS, MAX_COMMENT_COLUMNS, MULTIWORD_LINE, apart, multiword, note_comment
from .record import MAX_RECORD_BYTES, Multiword
from .strings import strings_of
from .words import Rule, split_texts

_SPACES = Kinds(lambda character: SPACE if character.isspace() else STARTS)


class Tidy(NamedTuple):
    records: pa.RecordBatch
    """Numbered from 0."""
    sizes: Ints
    """As `blocks_of` counts them."""
    blank_lines: int = 0
    multiwords: Iterable[Multiword] = ()
    """With their words numbered through the piece. They are looked for only if this is iterated."""

    @property
    def block_starts(self) -> list[int]:
        ends, starts = offsets_of(self.sizes), [0]
        while (start := int(np.searchsorted(ends, ends[starts[-1]] + BLOCK_CHARACTERS))) < len(self.records):
            starts.append(start)
        return starts


def read_tidy(piece: FileInput, rule: Rule) -> Tidy | None:
    source = piece.source
    if not (piece.is_piece and piece.records == "line" and isinstance(data := source.file, bytes)):
        return None
    data = data.removeprefix(b"\xef\xbb\xbf")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    data = data if data.endswith(b"\n") else data + b"\n"
    values = np.frombuffer(data, np.uint8)
    try:
        (whole := strings_of(values, np.array([0, len(data)]))).validate(full=True)
    except pa.ArrowInvalid:
        return None
    if not values.min() or len(data) > MAX_RECORD_BYTES or contains(values, "\ufeff"):
        return None
    if piece.format == "text":
        lines = pc.split_pattern(whole, "\n").flatten()[:-1]
        filled = np.flatnonzero(pc.and_not(pc.greater(pc.binary_length(lines), 0), pc.utf8_is_space(lines)))
        texts = lines if len(filled) == len(lines) else lines.take(filled)
        records = _records(piece, texts, filled, *split_texts(texts, rule), {})
        return Tidy(records, RECORD_CHARACTERS + np.asarray(pc.utf8_length(texts), np.int64), len(lines) - len(filled))
    fields = find_fields(values, _SPACES.table_for(values))
    return _treebank(piece, values, fields) if fields and len(fields.sentences) else None


def _treebank(piece: FileInput, data: Bytes, fields: Fields) -> Tidy | None:
    tabs, firsts = fields.tabs, np.append(fields.sentences[:, 0], len(fields.heads))
    counts = np.diff(firsts)
    if (columns := _comments(data, fields)) is None:
        return None
    spaced, bounds = gather(data, tabs[FORM] + 1, tabs[FORM + 1] + 1)  # each form, and the tab after it
    spaced[bounds[1:] - 1] = ord(" ")
    texts = strings_of(*gather(spaced, bounds[firsts[:-1]], bounds[firsts[1:]] - 1))
    ends = offsets_of(pc.utf8_length(strings_of(spaced, bounds)))
    spans = np.column_stack([ends[:-1], ends[1:] - 1]) - ends[firsts[owners(counts)], None]
    labels = {}
    for field, name in enumerate(LABELS, FORM + 1):
        starts, stops = tabs[field] + 1, tabs[field + 1]
        if (blank := is_underscore(data, starts, stops)).all():
            labels[name] = pa.nulls(len(blank))
        elif field == HEAD:
            labels[name] = pa.array(np.maximum(fields.heads, 0), mask=blank)
        else:
            labels[name] = strings_of(*gather(data, starts, stops - blank), ~blank)
    records = _records(piece, texts, fields.sentences[:, 1], counts, spans, labels)
    described = np.zeros(len(counts), np.int64)
    for name, column in columns.items():
        records = records.append_column(column_name(name), column)
        described += np.asarray(pc.utf8_length(column).fill_null(0))
    return Tidy(records, RECORD_CHARACTERS + np.diff(ends[firsts]) + described // 64, 0, _multiwords(data, fields))


def _multiwords(data: Bytes, fields: Fields) -> Iterator[Multiword]:
    lines, found = list(re.finditer(MULTIWORD_LINE.encode(), b"\n" + data.tobytes())), []
    firsts = np.append(fields.sentences[:, 0], len(fields.heads))
    next_words = np.searchsorted(fields.tabs[0], [line.start() - 1 for line in lines]).clip(max=firsts[-1] - 1)
    for line, sentence in zip(lines, np.searchsorted(firsts, next_words, "right").tolist(), strict=True):
        first, last, form, misc = (group.decode() for group in line.groups())
        if token := multiword(first, last, form, misc, firsts[sentence] - firsts[sentence - 1]):
            found.append(token._replace(first=token.first + int(firsts[sentence - 1])))
    yield from apart(found)


def _comments(data: Bytes, fields: Fields) -> dict[str, pa.Array] | None:
    """Only what comes before the equals sign goes through Python, and each spelling of it once."""
    sentences, starts, signs, stops = fields.comments.T
    coded = strings_of(*gather(data, starts, signs + 1)).dictionary_encode()
    if len(coded.dictionary) > MAX_COMMENT_COLUMNS:
        return None
    spellings: dict[str, list[int]] = {}
    for code, spelling in enumerate(coded.dictionary.to_pylist()):
        note_comment(spelling, noted := dict[str, object]())
        for name in noted:
            spellings.setdefault(name, []).append(code)
    values, columns = pc.utf8_trim_whitespace(strings_of(*gather(data, signs + 1, stops))), {}
    for name, codes in spellings.items():
        own, last = np.flatnonzero(np.isin(coded.indices, codes)), np.full(len(fields.sentences), -1)
        np.maximum.at(last, sentences[own], own)
        columns[name] = values.take(pa.array(last, mask=last < 0))
    return columns


def _records(
    piece: FileInput, texts: pa.Array, lines: Ints, counts: Ints, spans: Ints, labels: dict[str, pa.Array]
) -> pa.RecordBatch:
    words = {"start": pa.array(spans[:, 0].astype(np.int32)), "end": pa.array(spans[:, 1].astype(np.int32))}
    columns = {"record": np.arange(len(texts)), "text": texts, "source": pa.repeat(piece.name, len(texts))}
    return pa.record_batch(columns | {"line": lines + piece.source.first_line, "words": nested(words | labels, counts)})
