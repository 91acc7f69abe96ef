"""Decide a block's rows: the values of their columns, and the tokens that each one pools.

Planning calls `count_rows`. Computing calls `lay_out_rows`, which must give as many rows.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.options import Options
from layertap_engine.corpus.block import (
    OWN_COLUMNS,
    OWN_FORM,
    OWN_WORD_FIELDS,
    TURNS,
    Words,
    has_turns,
    is_paired,
    place_of,
    text_columns,
    word_counts,
)
from layertap_engine.corpus.turns import turn_columns, turn_rows, turns_at, words_with_turns
from layertap_engine.corpus.values import code_point_counts, integers_of, strings_of, utf8_of
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import group_bounds, offsets_of, owners, places
from layertap_kernels.utf8 import byte_places, gather
from .chats import tokenize_chats
from .rearrange import rearranged
from .tokenizer import Tokenizer
from .tokens import FIRST, RUNS, SECOND, Alignment, Tokens
from .windows import WindowMap, Windows

TokenRanges = tuple[Ints, Ints]
"""The firsts and the stops of ranges of tokens. Both have the shape (rows, spans), and most rows have one span."""


@dataclass(frozen=True)
class Rows:
    """The rows of a block, with all that the model needs to compute their vectors."""

    table: pa.RecordBatch
    """Every column but the vectors."""
    firsts: Ints
    """(rows, spans): a row pools the tokens from each first up to its stop."""
    stops: Ints
    extents: TokenRanges
    """All the tokens that each row stands for, even if it pools only some of them."""
    scored: TokenRanges
    """The tokens that count towards each row's score. No token counts for two words."""
    apart: bool
    """Whether the vectors of a row's two spans are concatenated, and not pooled together."""
    window_map: WindowMap
    """Says which window each token's vector comes from, and from which position."""
    tokens: Tokens
    """The tokens that the model is given, after any ablation. The windows are cut from these."""
    windows: Windows
    context: int | None
    """If this is set, the `windows` are not used, and each row sees only so many tokens before it."""
    alignment: Alignment
    counts: dict[str, int]
    """The block's share of the counts in its part's marker."""

    def own_windows(self, ranges: TokenRanges, chosen: slice) -> tuple[Windows, Ints]:
        """Under `--context`, return `Windows.of_rows` for these ranges of the `chosen` rows."""
        firsts, stops = (bounds[chosen, 0] for bounds in ranges)
        return Windows.of_rows(self.tokens, firsts, stops, self.context or 0)


@dataclass(frozen=True)
class _Units:
    """The words, tokens, spans, turns or sentences of a block. Each is a row, unless a filter leaves it out."""

    records: Ints
    texts: pa.Array
    starts: Ints
    ends: Ints
    segments: Ints
    firsts: Ints
    """(units, spans): a unit has the tokens from each first up to its stop. Only a sentence can have several."""
    stops: Ints
    columns: dict[str, pa.Array]
    """The labels, and any columns that only this kind of unit has."""
    kept: Bools | None
    """Marks the units that pass the filter, if there is one."""


def fit_tokens(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> tuple[Tokens, int]:
    """Tokenize a block and apply `--long`. Return the tokens, and how many records were longer than the limit."""
    if has_turns(block):
        tokens = tokenize_chats(block, tokenizer)
    else:
        tokens = tokenizer(*text_columns(block), special=options.special != "none")
    long = (tokens.lengths > options.max_length).nonzero()[0]
    if len(long) and options.long == "error":
        raise InputError(
            f"{place_of(block, long[0])} has {tokens.lengths[long[0]]} tokens, and the limit is {options.max_length}. "
            "Split it, or use --long window or --long truncate."
        )
    if len(long):
        added = int(tokens.runs[long, ::2].sum(axis=1).max())  # the even runs hold the special tokens
        if added >= options.max_length:
            raise InputError(
                f"The prompt and the special tokens take {added} tokens, and the limit is {options.max_length}. "
                "Shorten --prompt, or raise --max-length."
            )
    if options.long == "truncate":
        from_left = options.truncation_side == "left"
        tokens = tokens.truncated(options.max_length, from_left=from_left, as_one_text=options.causal)
    return tokens, len(long)


def tokens_for_planning(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Tokens | None:
    """Refuse records that will not fit the model, tokenizing them only if that is needed to tell.

    Return the tokens if they are the rows, and otherwise None.
    """
    special = tokenizer.special_count(paired=is_paired(block))
    if options.special != "none" and options.max_length <= special:
        raise InputError(f"--max-length {options.max_length} leaves no room beside {special} special tokens. Raise it.")
    if options.context is not None:
        check_room_for_context(block, tokenizer, options)
    if options.unit != "token" and options.long != "error" and not options.frame:
        return None
    tokens, _ = fit_tokens(block, tokenizer, options)
    return tokens if options.unit == "token" else None


def words_for_planning(block: pa.RecordBatch, options: Options) -> Words | None:
    """Return the words, spans or turns that decide a block's rows, or None if each record is one row."""
    if options.unit == "sentence":
        return None
    if options.unit == "span":
        return Words.of(block, "span_rows")
    return turn_rows(block) if options.unit == "turn" else words_with_turns(block)


def count_rows(
    block: pa.RecordBatch, words: Words | None, tokens: Tokens | None, tokenizer: Tokenizer, options: Options
) -> Ints:
    """Return how many rows each record will have, given `words_for_planning` and `tokens_for_planning`."""
    if words is None:
        return np.ones(len(block), np.int64)
    if tokens is not None:
        chosen = tokens_with_rows(tokens, options)
        if words.kept is not None:
            chosen &= _kept_tokens(block, words.kept, tokens, Alignment.between(words, tokens))
        return np.bincount(owners(tokens.lengths)[chosen], minlength=len(block))
    if words.kept is not None:  # spans are always marked as kept or not
        return np.bincount(words.records[words.kept], minlength=len(block))
    rows = np.bincount(words.records, minlength=len(block))
    if options.special != "keep" or options.unit == "turn":
        return rows
    if has_turns(block):
        tokens, _ = fit_tokens(block, tokenizer, options)
        return rows + np.bincount(owners(tokens.lengths)[tokens.special], minlength=len(block))
    return rows + tokenizer.special_count(paired=is_paired(block)) * tokenizer.gets_special_tokens(block["text"])


def tokens_with_rows(tokens: Tokens, options: Options) -> Bools:
    """Mark the tokens that get a row under `--unit token`, before any filter."""
    return ~tokens.special | tokens.special_outside_prompt if options.special == "keep" else ~tokens.special


def _kept_tokens(block: pa.RecordBatch, kept_words: Bools, tokens: Tokens, alignment: Alignment) -> Bools:
    """Mark the tokens of the kept words. A filter on whole messages also keeps the white space between their words."""
    if has_turns(block) and Words.of(block).kept is None:
        turns = Words.of(block, TURNS)
        return np.isin(_turns_of_tokens(turns, tokens), np.flatnonzero(cast(Bools, turns.kept)))
    return alignment.tokens_of(kept_words)


def _turns_of_tokens(turns: Words, tokens: Tokens) -> Ints:
    """Return the message that each token is in, or -1 for a token of the template."""
    return np.where(tokens.special, -1, turns_at(turns, owners(tokens.lengths), tokens.starts))


def lay_out_rows(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Rows:
    """Tokenize a block, cut it into windows, and work out its rows."""
    tokens, long_records = fit_tokens(block, tokenizer, options)
    words = words_with_turns(block)
    alignment = Alignment.between(words, tokens)
    fed, moved = rearranged(block, tokens, alignment, tokenizer, options)
    windows = Windows.cut(fed, options.max_length, earliest=options.causal)
    window_map = WindowMap.of(windows, moved)
    if options.unit == "word":
        units = _word_units(block, words, tokens, alignment, tokenizer, options)
    elif options.unit == "token":
        units = _token_units(block, words, tokens, alignment, tokenizer, options)
    elif options.unit == "span":
        units = _span_units(block, Words.of(block, "span_rows"), tokens)
    elif options.unit == "turn":
        units = _span_units(block, turn_rows(block), tokens)
    else:
        units = _sentence_units(block, tokens, options)

    is_filled = units.firsts < units.stops
    has_tokens = np.asarray(is_filled.any(axis=1))
    first_tokens = np.where(is_filled, units.firsts, len(tokens.ids)).min(axis=1, keepdims=True)
    positions = np.zeros(len(has_tokens), np.int32)
    if options.context is None:
        positions[has_tokens] = window_map.position(first_tokens[has_tokens, 0])
    else:
        in_record = first_tokens[:, 0] - tokens.offsets[units.records]
        positions[:] = np.minimum(in_record, tokens.leads[units.records] + options.context)
    table = pa.RecordBatch.from_pydict(
        {
            "record": integers_of(block.column("record").to_numpy()[units.records], pa.int64()),
            "index": integers_of(places(np.bincount(units.records, minlength=len(block))), pa.int32()),
            "text": units.texts,
            "start": integers_of(units.starts, pa.int32()),
            "end": integers_of(units.ends, pa.int32()),
            "segment": integers_of(units.segments, pa.int8()),
            "position": pa.array(positions, mask=~has_tokens),
            "n_tokens": integers_of((units.stops - units.firsts).sum(axis=1), pa.int32()),
            **units.columns,
        }
    )

    pooled = units.firsts, units.stops
    if options.pool in ("first", "last", "endpoints"):
        last_tokens = np.where(is_filled, units.stops - 1, 0).max(axis=1, keepdims=True)
        by_pool = {"first": [first_tokens], "last": [last_tokens], "endpoints": [first_tokens, last_tokens]}
        picked = np.hstack(by_pool[options.pool])
        pooled = picked, picked + has_tokens[:, None]
    extents = _text_ranges(tokens) if options.unit == "sentence" else (units.firsts, units.stops)
    scored = extents
    if options.score and options.unit == "word":
        partition = _word_units(block, words, tokens, alignment.partitioned(tokens), tokenizer, options)
        scored = partition.firsts, partition.stops
    elif options.score and options.unit == "span":
        spans = alignment.partitioned(tokens).of_spans(Words.of(block, "span_rows"), words, tokens)
        scored = spans.firsts[:, None], spans.stops[:, None]
    if (kept := units.kept) is not None:
        table = table.filter(kept)
        pooled, extents, scored = ((firsts[kept], stops[kept]) for firsts, stops in (pooled, extents, scored))

    is_truncated = options.long == "truncate"
    counts = {
        "records": len(block),
        "rows": len(table),
        "tokens": len(tokens.ids),
        "windowed": 0 if is_truncated or "context" in options.ablate or options.context is not None else long_records,
        "truncated": long_records if is_truncated else 0,
        **_count_words(words, tokens, alignment, tokenizer),
        "typed": int(np.count_nonzero(tokenizer.is_typed(tokens.ids) & ~tokens.special)),
    }
    apart = options.pool == "endpoints"
    return Rows(table, *pooled, extents, scored, apart, window_map, fed, windows, options.context, alignment, counts)


def check_room_for_context(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> None:
    """Refuse a block in which some row does not fit the model together with its `--context`."""
    rows = lay_out_rows(block, tokenizer, options)
    for ranges in (rows.extents, rows.scored):
        windows, _ = rows.own_windows(ranges, slice(None))
        if windows.lengths.max(initial=0) > options.max_length:
            longest = windows.lengths.argmax()
            raise InputError(
                f"{place_of(block, windows.records[longest])} has a {options.unit} that takes "
                f"{windows.lengths[longest]} tokens with its context, and the limit is {options.max_length}. "
                "Lower --context."
            )


def _count_words(words: Words, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer) -> dict[str, int]:
    """Count the words that pass the filter, and those among them that have an unknown token or no token at all."""
    firsts, stops = alignment.firsts, alignment.stops
    if words.kept is not None:
        firsts, stops = firsts[words.kept], stops[words.kept]
    unknown_before = offsets_of(tokens.ids == tokenizer.unknown_id)
    return {
        "words": len(firsts),
        "unknown": int(np.count_nonzero(unknown_before[stops] > unknown_before[firsts])),
        "dropped": int(np.count_nonzero(firsts == stops)),
    }


# The values of --unit


def _word_units(
    block: pa.RecordBatch, words: Words, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> _Units:
    fields, records, starts, ends, segments, kept = words
    texts = _substrings(block, words)
    if OWN_FORM in fields.type.names:
        texts = pc.coalesce(fields.field(OWN_FORM), texts)
    if options.special != "keep":
        firsts, stops = alignment.firsts[:, None], alignment.stops[:, None]
        return _Units(records, texts, starts, ends, segments, firsts, stops, _labels(fields), kept)

    # The special tokens get rows too. Sorting by run and by offset puts them in their places among the words.
    special = np.flatnonzero(tokens.special_outside_prompt)
    special_records = owners(tokens.lengths)[special]
    word_runs = RUNS * records + np.where(segments, SECOND, FIRST)
    special_runs = RUNS * special_records + tokens.kinds[special]
    offsets = np.concatenate([2 * starts + 1, 2 * tokens.starts[special]])  # on a tie, the special token comes first
    order = np.lexsort((offsets, np.concatenate([word_runs, special_runs])))
    word_of_row = np.where(order < len(records), order, -1)

    def merge(of_words: Ints, of_special: Ints) -> Ints:
        return np.concatenate([of_words, of_special])[order]

    return _Units(
        merge(records, special_records),
        pa.concat_arrays([texts, tokenizer.strings(tokens.ids[special])]).take(order),
        merge(starts, tokens.starts[special]),
        merge(ends, tokens.ends[special]),
        merge(segments, tokens.segments[special]),
        merge(alignment.firsts, special)[:, None],
        merge(alignment.stops, special + 1)[:, None],
        _labels(fields, word_of_row),
        None if kept is None else np.append(kept, False)[word_of_row],  # a filter keeps no special token
    )


def _token_units(
    block: pa.RecordBatch, words: Words, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> _Units:
    chosen = np.flatnonzero(tokens_with_rows(tokens, options))
    records = owners(tokens.lengths)[chosen]
    own_words = alignment.words[chosen]
    columns = {
        "token_id": pa.array(tokens.ids[chosen], pa.int32()),
        "word_index": pa.array(own_words - offsets_of(word_counts(block))[records], pa.int32(), mask=own_words < 0),
        **_labels(words.fields, own_words),
    }
    if has_turns(block):  # a token of white space is in no word, but it is in a message
        turns = Words.of(block, TURNS)
        columns |= turn_columns(turns, _turns_of_tokens(turns, tokens)[chosen])
    return _Units(
        records,
        tokenizer.strings(tokens.ids[chosen]),
        tokens.starts[chosen],
        tokens.ends[chosen],
        tokens.segments[chosen],
        chosen[:, None],
        chosen[:, None] + 1,
        columns,
        None if words.kept is None else _kept_tokens(block, words.kept, tokens, alignment)[chosen],
    )


def _span_units(block: pa.RecordBatch, spans: Words, tokens: Tokens) -> _Units:
    alignment = Alignment.between(spans, tokens)
    return _Units(
        spans.records,
        _substrings(block, spans),
        spans.starts,
        spans.ends,
        spans.segments,
        alignment.firsts[:, None],
        alignment.stops[:, None],
        _labels(spans.fields),
        spans.kept,
    )


def _sentence_units(block: pa.RecordBatch, tokens: Tokens, options: Options) -> _Units:
    firsts, stops = tokens.offsets[:-1, None], tokens.offsets[1:, None]
    if options.frame:
        firsts = np.minimum(firsts + options.frame.unpooled, stops)
    if options.pool == "cls":
        stops = np.minimum(firsts + 1, stops)
    elif options.special == "drop" and has_turns(block):
        firsts, stops = _message_ranges(tokens)
    elif options.special == "drop" or (options.special == "none" and options.frame):
        firsts, stops = _text_ranges(tokens)
    ends = code_point_counts(block["text"])
    columns = {name: block[name] for name in block.schema.names if name not in OWN_COLUMNS}
    zeros = np.zeros(len(block), np.int64)
    return _Units(np.arange(len(block)), block["text"], zeros, ends, zeros, firsts, stops, columns, None)


def _text_ranges(tokens: Tokens) -> TokenRanges:
    """Return the ranges of the tokens of each record's two texts. Unless it is a pair, the second range is empty."""
    bounds = offsets_of(tokens.runs.ravel())
    return bounds[:-1].reshape(-1, RUNS)[:, 1::2], bounds[1:].reshape(-1, RUNS)[:, 1::2]  # the odd runs are the texts


def _message_ranges(tokens: Tokens) -> TokenRanges:
    """Return the ranges of tokens that lie between the template's. Shorter conversations are padded with empty ones."""
    records = owners(tokens.lengths)
    bounds = group_bounds(2 * records + tokens.special)
    said = np.flatnonzero(~tokens.special[bounds[:-1]])
    counts = np.bincount(records[bounds[said]], minlength=len(tokens.lengths))
    firsts, stops = np.zeros((2, len(counts), max(1, counts.max())), np.int64)
    cells = owners(counts), places(counts)
    firsts[cells], stops[cells] = bounds[said], bounds[said + 1]
    return firsts, stops


def _substrings(block: pa.RecordBatch, words: Words) -> pa.Array:
    """Cut each word or span out of its record's first or second text. The offsets count code points."""
    data, offsets = utf8_of(pa.concat_arrays(text_columns(block)))
    texts = (words.segments * len(block) + words.records).repeat(2)
    byte_offsets = byte_places(data, offsets, texts, np.array([words.starts, words.ends]).ravel("F"))
    return strings_of(*gather(data, byte_offsets[::2], byte_offsets[1::2]))


def _labels(fields: pa.StructArray, words: Ints | None = None) -> dict[str, pa.Array]:
    """Return the label columns of the given words, or by default of all. The word -1 gets nulls."""
    labels = {name: fields.field(name) for name in fields.type.names if name not in OWN_WORD_FIELDS}
    if words is None:
        return labels
    indices = pa.array(words, mask=words < 0)
    return {name: values.take(indices) for name, values in labels.items()}
