"""Parse a raw block of clean text or CoNLL-U in kernels, with no step in Python for each record.

The records are the same as the readers and `blocks_of` would give. Input for which that is in doubt is declined, and
left to the readers, so they alone define the formats and report errors.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Bytes, Ints
from layertap_kernels.conllu import FORM, HEAD, Fields, find_fields, is_underscore
from layertap_kernels.ragged import offsets_of, owners
from layertap_kernels.utf8 import SPACE, STARTS, Kinds, gather
from .block import BLOCK_CHARACTERS, CELL_CHARACTERS_PER_CHARACTER, RECORD_CHARACTERS, column_name, struct_lists
from .inputs import FileInput
from .readers.conllu import LABELS, MAX_COMMENT_COLUMNS, parse_comment, parse_multiword, without_overlaps
from .record import Multiword
from .values import strings_of
from .words import Rule, split_texts

_SPACES = Kinds(lambda character: SPACE if character.isspace() else STARTS)


class ParsedRecords(NamedTuple):
    """All the records of a raw block, with the columns of a block."""

    records: pa.RecordBatch
    """The records, numbered from 0."""
    sizes: Ints
    """What each record counts for towards the size of a block, as in `groups_of`."""
    blank_lines: int = 0
    multiwords: Iterable[Multiword] = ()
    """The multiword tokens, with words numbered through the raw block. They are parsed only if this is iterated."""

    @property
    def block_starts(self) -> list[int]:
        """The first record of each block."""
        offsets = offsets_of(self.sizes)
        starts = [0]
        while True:
            start = int(np.searchsorted(offsets, offsets[starts[-1]] + BLOCK_CHARACTERS))
            if start >= len(self.records):
                return starts
            starts.append(start)


def parse_in_kernels(file: FileInput, rule: Rule) -> ParsedRecords | None:
    """Parse the records that were cut from a file, mostly without the GIL. Returns None if they need the readers."""
    data = file.source.clean_utf8() if file.records == "line" else None
    if data is None:
        return None
    return _parse_text(file, data, rule) if file.format == "text" else _parse_conllu(file, data)


def _parse_text(file: FileInput, data: Bytes, rule: Rule) -> ParsedRecords:
    lines = pc.split_pattern(strings_of(data, np.array([0, len(data)])), "\n").flatten()[:-1]
    filled = np.flatnonzero(pc.and_not(pc.greater(pc.binary_length(lines), 0), pc.utf8_is_space(lines)))
    texts = lines if len(filled) == len(lines) else lines.take(filled)
    counts, spans = split_texts(texts, rule)
    records = _record_batch(file, texts, filled, counts, spans, {})
    sizes = RECORD_CHARACTERS + np.asarray(pc.utf8_length(texts), np.int64)
    return ParsedRecords(records, sizes, blank_lines=len(lines) - len(filled))


def _parse_conllu(file: FileInput, data: Bytes) -> ParsedRecords | None:
    fields = find_fields(data, _SPACES.table_for(data))
    if fields is None or not len(fields.sentences):
        return None
    comments = _comment_columns(data, fields)
    if comments is None:
        return None
    first_words = np.append(fields.sentences[:, 0], len(fields.heads))
    counts = np.diff(first_words)

    # Each form is copied with the tab after it, which becomes a space. A sentence's text is then a run of those.
    forms, byte_offsets = gather(data, fields.tabs[FORM] + 1, fields.tabs[FORM + 1] + 1)
    forms[byte_offsets[1:] - 1] = ord(" ")
    texts = strings_of(*gather(forms, byte_offsets[first_words[:-1]], byte_offsets[first_words[1:]] - 1))
    offsets = offsets_of(pc.utf8_length(strings_of(forms, byte_offsets)))
    spans = np.column_stack([offsets[:-1], offsets[1:] - 1]) - offsets[first_words[owners(counts)], None]

    records = _record_batch(file, texts, fields.sentences[:, 1], counts, spans, _label_columns(data, fields))
    comment_lengths = np.zeros(len(counts), np.int64)
    for name, column in comments.items():
        records = records.append_column(column_name(name), column)
        comment_lengths += np.asarray(pc.utf8_length(column).fill_null(0))
    sizes = RECORD_CHARACTERS + np.diff(offsets[first_words]) + comment_lengths // CELL_CHARACTERS_PER_CHARACTER
    return ParsedRecords(records, sizes, multiwords=_multiwords(data, fields, counts))


def _label_columns(data: Bytes, fields: Fields) -> dict[str, pa.Array]:
    labels = {}
    for field, name in enumerate(LABELS, FORM + 1):
        starts, stops = fields.tabs[field] + 1, fields.tabs[field + 1]
        is_null = is_underscore(data, starts, stops)
        if is_null.all():
            labels[name] = pa.nulls(len(is_null))
        elif field == HEAD:
            labels[name] = pa.array(np.maximum(fields.heads, 0), mask=is_null)
        else:
            labels[name] = strings_of(*gather(data, starts, stops - is_null), ~is_null)
    return labels


def _multiwords(data: Bytes, fields: Fields, word_counts: Ints) -> Iterator[Multiword]:
    sentences, starts, stops = fields.other_tokens.T
    lines = strings_of(*gather(data, starts, stops)).to_pylist()
    tokens = []
    for sentence, line in zip(sentences.tolist(), lines, strict=True):
        token_id, form, *_, misc = line.split("\t")
        if token := parse_multiword(token_id, form, misc, word_counts[sentence]):
            tokens.append(token._replace(first=token.first + int(fields.sentences[sentence, 0])))
    yield from without_overlaps(tokens)


def _comment_columns(data: Bytes, fields: Fields) -> dict[str, pa.Array] | None:
    """Return a column for each kind of comment, or None if there may be too many kinds.

    Only the keys go through Python, and each spelling of a key only once. If a sentence repeats a key, the last counts.
    """
    sentences, starts, equals_signs, stops = fields.comments.T
    keys = strings_of(*gather(data, starts, equals_signs + 1)).dictionary_encode()
    if len(keys.dictionary) > MAX_COMMENT_COLUMNS:
        return None
    codes_by_name: dict[str, list[int]] = {}
    for code, key in enumerate(keys.dictionary.to_pylist()):
        if comment := parse_comment(key):
            codes_by_name.setdefault(comment[0], []).append(code)
    values = pc.utf8_trim_whitespace(strings_of(*gather(data, equals_signs + 1, stops)))
    columns = {}
    for name, codes in codes_by_name.items():
        matching = np.flatnonzero(np.isin(keys.indices, codes))
        last = np.full(len(fields.sentences), -1)
        np.maximum.at(last, sentences[matching], matching)
        columns[name] = values.take(pa.array(last, mask=last < 0))
    return columns


def _record_batch(
    file: FileInput, texts: pa.Array, lines: Ints, counts: Ints, spans: Ints, labels: dict[str, pa.Array]
) -> pa.RecordBatch:
    words = {"start": pa.array(spans[:, 0].astype(np.int32)), "end": pa.array(spans[:, 1].astype(np.int32))}
    return pa.record_batch(
        {
            "record": np.arange(len(texts)),
            "text": texts,
            "source": pa.repeat(file.name, len(texts)),
            "line": lines + file.source.first_line,
            "words": struct_lists(words | labels, counts),
        }
    )
