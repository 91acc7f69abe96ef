"""A block is a few thousand words' worth of records, as one Arrow record batch.

Its columns are `record`, `text`, `source`, `line`, the input's own columns, and `words`: for each record a list of
structs that hold a word's `start`, `end` and labels.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from layertap_engine.corpus.record import Record
from layertap_engine.corpus.words import locate_words
from layertap_engine.options import WordRule
from layertap_engine.ragged import offsets_of
from layertap_kernels.arrays import Ints

BLOCK_CHARACTERS = 1 << 16
"""Tokenizing takes about 170 bytes of memory for a byte of text, so records are tokenized a block at a time."""

OWN_COLUMNS = ("record", "text", "source", "line", "words")
_RESERVED = re.compile(
    "|".join(OWN_COLUMNS)
    + r"|index|start|end|segment|position|n_tokens|token_id|word_index|(layer|attn_out|mlp_out|neurons)_\d+"
)


def blocks_of(records: Iterable[Record], rule: WordRule) -> Iterator[pa.RecordBatch]:
    """Number the records from 0, find their words, and group them."""
    group: list[Record] = []
    first = size = 0
    for record in records:
        group.append(record)
        content = record.content
        size += 1 + len(content) + (0 if isinstance(content, str) else sum(map(len, content)))
        if size >= BLOCK_CHARACTERS:
            yield _block(group, first, rule)
            group, first, size = [], first + len(group), 0
    if group:
        yield _block(group, first, rule)


def word_counts(block: pa.RecordBatch) -> Ints:
    return np.asarray(block["words"].value_lengths(), np.int64)


def word_spans(block: pa.RecordBatch) -> tuple[Ints, Ints]:
    """The start and the end of every word, each in its own record's text."""
    words = block["words"].flatten()
    return np.asarray(words.field("start"), np.int64), np.asarray(words.field("end"), np.int64)


def place_of(block: pa.RecordBatch, index: int) -> str:
    """Where a record came from, for a message."""
    record, source, line = (block[name][index].as_py() for name in ("record", "source", "line"))
    return f"Text {record}" if source is None else f"{source}, line {line}"


def conform(block: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`block` under a wider schema, with nulls for the columns and labels that it lacks."""
    columns = [
        block[field.name].cast(field.type) if field.name in block.schema.names else pa.nulls(len(block), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _block(records: list[Record], first: int, rule: WordRule) -> pa.RecordBatch:
    texts, spans = zip(*(locate_words(record.content, rule) for record in records), strict=True)
    bounds = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int32).reshape(-1, 2)
    words = {"start": pa.array(bounds[:, 0]), "end": pa.array(bounds[:, 1])}
    for name in dict.fromkeys(chain.from_iterable(record.labels for record in records)):
        values = (record.labels.get(name) or [None] * len(own) for record, own in zip(records, spans, strict=True))
        words[_column_name(name)] = pa.array(list(chain.from_iterable(values)))
    columns = {
        "record": pa.array(np.arange(first, first + len(records), dtype=np.int64)),
        "text": pa.array(texts, pa.string()),
        "source": pa.array([record.source for record in records], pa.string()),
        "line": pa.array([record.line for record in records], pa.int64()),
        "words": pa.ListArray.from_arrays(
            pa.array(offsets_of([len(own) for own in spans]), pa.int32()),
            pa.StructArray.from_arrays(list(words.values()), list(words)),
        ),
    }
    for name in dict.fromkeys(chain.from_iterable(record.columns for record in records)):
        columns[_column_name(name)] = pa.array([record.columns.get(name) for record in records])
    return pa.RecordBatch.from_pydict(columns)


def _column_name(name: str) -> str:
    """A name of ours gets the prefix `input_`. So does one of ours with that prefix, or the two would collide."""
    return f"input_{name}" if _RESERVED.fullmatch(re.sub("^(input_)+", "", name)) else name
