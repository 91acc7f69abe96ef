"""What a row stands for: a word, a token, a span or a sentence."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.options import Options
from layertap_engine.corpus.block import (
    OWN_COLUMNS,
    OWN_FORM,
    OWN_WORD_FIELDS,
    kept_words,
    text_columns,
    text_lengths,
    word_counts,
    word_spans,
)
from layertap_engine.corpus.strings import strings_of, utf8_of
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, owners
from layertap_kernels.utf8 import byte_places, gather
from .align import Alignment
from .tokenizer import Tokenizer
from .tokens import FIRST, SECOND, Tokens


@dataclass(frozen=True)
class Units:
    """One entry for each row, before any filter."""

    records: Ints
    texts: pa.Array
    starts: Ints
    ends: Ints
    segments: Ints
    firsts: Ints
    """(rows, spans): a row pools the tokens from each first up to its stop. Only a pair's sentence has two spans."""
    stops: Ints
    columns: dict[str, pa.Array]
    kept: Bools | None


def word_units(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> Units:
    records, (starts, ends, segments) = owners(word_counts(block)), word_spans(block)
    texts, words = _texts(block, records, starts, ends, segments), block["words"].flatten()
    if OWN_FORM in words.type.names:
        texts = pc.coalesce(words.field(OWN_FORM), texts)

    if options.special != "keep":
        spans = alignment.firsts[:, None], alignment.stops[:, None]
        return Units(records, texts, starts, ends, segments, *spans, _labels(block), kept_words(block))

    # The special tokens have rows too, around their record's words.
    special = np.flatnonzero(tokens.wrapping)
    special_records = owners(tokens.lengths)[special]
    runs = [5 * records + np.where(segments, SECOND, FIRST), 5 * special_records + tokens.kinds[special]]
    order = np.argsort(np.concatenate(runs), kind="stable")
    words, kept = np.where(order < len(records), order, -1), kept_words(block)

    def merge(of_words: Ints, of_special: Ints) -> Ints:
        return np.concatenate([of_words, of_special])[order]

    return Units(
        merge(records, special_records),
        pa.concat_arrays([texts, tokenizer.strings(tokens.ids[special])]).take(order),
        merge(starts, tokens.starts[special]),
        merge(ends, tokens.ends[special]),
        merge(segments, tokens.segments[special]),
        merge(alignment.firsts, special)[:, None],
        merge(alignment.stops, special + 1)[:, None],
        _labels(block, words),
        None if kept is None else np.append(kept, False)[words],
    )


def tokens_with_rows(tokens: Tokens, options: Options) -> Bools:
    return ~tokens.special | tokens.wrapping if options.special == "keep" else ~tokens.special


def token_units(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> Units:
    chosen = np.flatnonzero(tokens_with_rows(tokens, options))
    records, words, kept = owners(tokens.lengths)[chosen], alignment.words[chosen], kept_words(block)
    columns = {
        "token_id": pa.array(tokens.ids[chosen], pa.int32()),
        "word_index": pa.array(words - offsets_of(word_counts(block))[records], pa.int32(), mask=words < 0),
        **_labels(block, words),
    }
    return Units(
        records,
        tokenizer.strings(tokens.ids[chosen]),
        tokens.starts[chosen],
        tokens.ends[chosen],
        tokens.segments[chosen],
        chosen[:, None],
        chosen[:, None] + 1,
        columns,
        None if kept is None else alignment.tokens_of(kept)[chosen],
    )


def text_runs(tokens: Tokens) -> tuple[Ints, Ints]:
    """(records, 2): where each of a record's two texts starts, and where it stops."""
    bounds = offsets_of(tokens.runs.ravel())
    return bounds[:-1].reshape(-1, 5)[:, [FIRST, SECOND]], bounds[1:].reshape(-1, 5)[:, [FIRST, SECOND]]


def sentence_units(block: pa.RecordBatch, tokens: Tokens, options: Options) -> Units:
    firsts, stops = tokens.offsets[:-1, None], tokens.offsets[1:, None]
    if options.frame:
        firsts = np.minimum(firsts + options.frame.unpooled, stops)
    if options.pool == "cls":
        stops = np.minimum(firsts + 1, stops)
    elif options.special == "drop" or (options.special == "none" and options.frame):
        firsts, stops = text_runs(tokens)
    ends = text_lengths(block)[:, 0]
    columns = {name: block[name] for name in block.schema.names if name not in OWN_COLUMNS}
    zeros = np.zeros_like(ends)
    return Units(np.arange(len(block)), block["text"], zeros, ends, zeros, firsts, stops, columns, None)


def span_units(block: pa.RecordBatch, tokens: Tokens) -> Units:
    records, (starts, ends, segments) = owners(word_counts(block, "span_rows")), word_spans(block, "span_rows")
    alignment = Alignment.of(block, tokens, "span_rows")
    return Units(
        records,
        _texts(block, records, starts, ends, segments),
        starts,
        ends,
        segments,
        alignment.firsts[:, None],
        alignment.stops[:, None],
        _labels(block, column="span_rows"),
        kept_words(block, "span_rows"),
    )


def _texts(block: pa.RecordBatch, records: Ints, starts: Ints, ends: Ints, segments: Ints) -> pa.Array:
    data, offsets = utf8_of(pa.concat_arrays(text_columns(block)))
    texts = np.repeat(segments * len(block) + records, 2)
    places = byte_places(data, offsets, texts, np.column_stack([starts, ends]).ravel())
    return strings_of(*gather(data, places[::2], places[1::2]))


def _labels(block: pa.RecordBatch, words: Ints | None = None, column: str = "words") -> dict[str, pa.Array]:
    """The labels of all words, or of those given, with nulls for -1."""
    struct = block[column].flatten()
    labels = {name: struct.field(name) for name in struct.type.names if name not in OWN_WORD_FIELDS}
    if words is None:
        return labels
    indices = pa.array(words, mask=words < 0)
    return {name: values.take(indices) for name, values in labels.items()}
