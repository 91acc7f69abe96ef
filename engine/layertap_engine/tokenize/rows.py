"""Decide a block's rows: what their columns say, and which tokens each one pools."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import OWN_COLUMNS, place_of, word_counts, word_spans
from layertap_engine.errors import InputError
from layertap_engine.options import Options
from layertap_engine.ragged import offsets_of, owners, places, ranges
from layertap_engine.tokenize.align import Alignment
from layertap_engine.tokenize.tokens import Tokenizer, Tokens
from layertap_engine.tokenize.windows import Windows
from layertap_kernels.arrays import Ints


@dataclass(frozen=True)
class Rows:
    """A block, ready for the model."""

    table: pa.RecordBatch
    """Every column but the vectors."""
    firsts: Ints
    """Row i pools the tokens from firsts[i] up to stops[i]."""
    stops: Ints
    tokens: Tokens
    windows: Windows
    counts: dict[str, int]


@dataclass(frozen=True)
class _Spans:
    """What differs between the units. One entry for each row."""

    records: Ints
    texts: pa.Array
    starts: Ints
    ends: Ints
    firsts: Ints
    stops: Ints
    columns: dict[str, pa.Array]


def fit_tokens(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> tuple[Tokens, int]:
    """The tokens that the model will be given, and how many records are longer than it takes at once."""
    tokens = tokenizer(block["text"].to_pylist(), special=options.special != "none")
    long = np.flatnonzero(tokens.lengths > options.max_length)
    if len(long) and options.long == "error":
        raise InputError(
            f"{place_of(block, long[0])} has {tokens.lengths[long[0]]} tokens, and the limit is {options.max_length}. "
            "Split it, or use --long window or --long truncate."
        )
    return (tokens.truncated(options.max_length) if options.long == "truncate" else tokens), len(long)


def count_rows(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Ints:
    """How many rows each record will have. Tokenizes only where it must."""
    special = tokenizer.lead + tokenizer.trail
    if options.unit == "token" or options.long == "error":
        tokens, _ = fit_tokens(block, tokenizer, options)
        if options.unit == "token":
            return tokens.lengths - (special if options.special == "drop" else 0)
    if options.unit == "sentence":
        return np.ones(len(block), np.int64)
    return word_counts(block) + (special if options.special == "keep" else 0)


def lay_out_rows(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Rows:
    tokens, long = fit_tokens(block, tokenizer, options)
    windows = Windows.cut(tokens, options.max_length)
    alignment = Alignment.of(block, tokens)
    if options.unit == "word":
        spans = _word_spans(block, tokens, alignment, tokenizer, options)
    elif options.unit == "token":
        spans = _token_spans(block, tokens, alignment, tokenizer, options)
    else:
        spans = _sentence_spans(block, tokens, options)

    firsts, stops = spans.firsts, spans.stops
    valid = firsts < stops
    positions = np.zeros(len(firsts), np.int32)
    positions[valid] = windows.position(firsts[valid])
    table = pa.RecordBatch.from_pydict(
        {
            "record": block["record"].take(spans.records),
            "index": pa.array(places(np.bincount(spans.records, minlength=len(block))), pa.int32()),
            "text": spans.texts,
            "start": pa.array(spans.starts, pa.int32()),
            "end": pa.array(spans.ends, pa.int32()),
            "segment": pa.array(np.zeros(len(firsts), np.int8)),
            "position": pa.array(positions, mask=~valid),
            "n_tokens": pa.array(stops - firsts, pa.int32()),
            **spans.columns,
        }
    )
    if options.pool == "first":
        stops = firsts + valid
    elif options.pool == "last":
        firsts = stops - valid

    unknown_before = offsets_of(tokens.ids == tokenizer.unknown_id)
    counts = {
        "records": len(block),
        "words": len(alignment.firsts),
        "rows": len(table),
        "tokens": len(tokens.ids),
        "unknown": int(np.count_nonzero(unknown_before[alignment.stops] > unknown_before[alignment.firsts])),
        "dropped": int(np.count_nonzero(alignment.firsts == alignment.stops)),
        "windowed": long if options.long == "window" else 0,
        "truncated": long if options.long == "truncate" else 0,
    }
    return Rows(table, firsts, stops, tokens, windows, counts)


def _word_spans(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> _Spans:
    records = owners(word_counts(block))
    starts, ends = word_spans(block)
    sources = block["text"].to_pylist()
    texts = [sources[r][a:b] for r, a, b in zip(records.tolist(), starts.tolist(), ends.tolist(), strict=True)]

    # With --special keep, the special tokens have rows too, before and after their record's words.
    kept = np.flatnonzero(tokens.special & (options.special == "keep"))
    kept_records = owners(tokens.lengths)[kept]
    sides = np.where(kept - tokens.offsets[kept_records] < tokens.lead, -1, 1)
    order = np.argsort(np.concatenate([3 * records, 3 * kept_records + sides]), kind="stable")

    def merge(of_words: Ints, of_special: Ints) -> Ints:
        return np.concatenate([of_words, of_special])[order]

    return _Spans(
        merge(records, kept_records),
        pa.array(texts + tokenizer.strings(tokens.ids[kept]), pa.string()).take(order),
        merge(starts, tokens.starts[kept]),
        merge(ends, tokens.ends[kept]),
        merge(alignment.firsts, kept),
        merge(alignment.stops, kept + 1),
        _labels(block, np.where(order < len(records), order, -1)),
    )


def _token_spans(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> _Spans:
    lead, trail = (0, 0) if options.special == "keep" else (tokens.lead, tokens.trail)
    lengths = tokens.lengths - lead - trail
    kept, records = ranges(tokens.offsets[:-1] + lead, lengths), owners(lengths)
    words = alignment.words[kept]
    columns = {
        "token_id": pa.array(tokens.ids[kept], pa.int32()),
        "word_index": pa.array(words - offsets_of(word_counts(block))[records], pa.int32(), mask=words < 0),
        **_labels(block, words),
    }
    texts = pa.array(tokenizer.strings(tokens.ids[kept]), pa.string())
    return _Spans(records, texts, tokens.starts[kept], tokens.ends[kept], kept, kept + 1, columns)


def _sentence_spans(block: pa.RecordBatch, tokens: Tokens, options: Options) -> _Spans:
    firsts, stops = tokens.offsets[:-1], tokens.offsets[1:]
    if options.pool == "cls":
        stops = firsts + 1
    elif options.special == "drop":
        firsts, stops = firsts + tokens.lead, stops - tokens.trail
    ends = np.asarray(pc.utf8_length(block["text"]), np.int64)
    columns = {name: block[name] for name in block.schema.names if name not in OWN_COLUMNS}
    return _Spans(np.arange(len(block)), block["text"], np.zeros_like(ends), ends, firsts, stops, columns)


def _labels(block: pa.RecordBatch, words: Ints) -> dict[str, pa.Array]:
    """The labels of the given words, and nulls for -1."""
    struct, indices = block["words"].flatten(), pa.array(words, mask=words < 0)
    names = [field.name for field in struct.type if field.name not in ("start", "end")]
    return {name: struct.field(name).take(indices) for name in names}
