"""Decide a block's rows: what their columns say, and which tokens each one pools."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from layertap_engine.config.options import Options
from layertap_engine.corpus.block import kept_words, place_of, text_columns, word_counts
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of, owners, places
from .align import Alignment
from .rearrange import alone, shuffled
from .tokenizer import Tokenizer
from .tokens import Tokens
from .units import sentence_units, span_units, text_runs, token_units, tokens_with_rows, word_units
from .windows import Stretches, Windows


@dataclass(frozen=True)
class Rows:
    """A block, ready for the model."""

    table: pa.RecordBatch
    """Every column but the vectors."""
    firsts: Ints
    """(rows, spans): a row pools the tokens from each first up to its stop."""
    stops: Ints
    extents: tuple[Ints, Ints]
    """Like those two, of all the tokens that a row stands for, whichever it pools."""
    scored: tuple[Ints, Ints]
    """Like those two, of the tokens that count towards a row's score. No token counts for two words."""
    apart: bool
    """Whether a row's two spans are laid side by side, and not pooled together."""
    stretches: Stretches
    """Where those tokens stand in the windows."""
    tokens: Tokens
    """What the windows are cut from."""
    windows: Windows
    alignment: Alignment
    counts: dict[str, int]


def fit_tokens(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> tuple[Tokens, int]:
    """The tokens that the model will be given, and how many records are longer than it takes at once."""
    tokens = tokenizer(*text_columns(block), special=options.special != "none")
    long = np.flatnonzero(tokens.lengths > options.max_length)
    if len(long) and options.long == "error":
        raise InputError(
            f"{place_of(block, long[0])} has {tokens.lengths[long[0]]} tokens, and the limit is {options.max_length}. "
            "Split it, or use --long window or --long truncate."
        )
    if len(long) and (added := int(tokens.runs[long, ::2].sum(axis=1).max())) >= options.max_length:
        raise InputError(
            f"The prompt and the special tokens take {added} tokens, and the limit is {options.max_length}. "
            "Shorten --prompt, or raise --max-length."
        )
    if options.long == "truncate":
        from_left = options.truncation_side == "left"
        tokens = tokens.truncated(options.max_length, from_left=from_left, running=options.causal)
    return tokens, len(long)


def tokens_for_planning(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Tokens | None:
    """Refuses what will not fit. Tokenizes only where it must, and returns the tokens only if they are the rows."""
    special = tokenizer.special_count(paired=len(text_columns(block)) == 2)
    if options.special != "none" and options.max_length <= special:
        raise InputError(f"--max-length {options.max_length} leaves no room beside {special} special tokens. Raise it.")
    if options.unit != "token" and options.long != "error" and not options.frame:
        return None
    tokens, _ = fit_tokens(block, tokenizer, options)
    return tokens if options.unit == "token" else None


def count_rows(block: pa.RecordBatch, tokens: Tokens | None, tokenizer: Tokenizer, options: Options) -> Ints:
    """How many rows each record will have. `tokens` comes from `tokens_for_planning`."""
    kept = kept_words(block)
    if tokens is not None:
        chosen = tokens_with_rows(tokens, options)
        chosen &= kept is None or Alignment.of(block, tokens).tokens_of(kept)
        return np.bincount(owners(tokens.lengths)[chosen], minlength=len(block))
    if options.unit == "sentence":
        return np.ones(len(block), np.int64)
    if options.unit == "span":
        records = owners(word_counts(block, "span_rows"))
        return np.bincount(records[kept_words(block, "span_rows")], minlength=len(block))
    if kept is not None:
        return np.bincount(owners(word_counts(block))[kept], minlength=len(block))
    special = tokenizer.special_count(paired=len(text_columns(block)) == 2)
    return word_counts(block) + (special * tokenizer.wraps(block["text"]) if options.special == "keep" else 0)


def rearranged(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> tuple[Tokens, Ints | None]:
    """The tokens that the model is given and, if rows have to follow theirs, where each of the block's went."""
    if "context" in options.ablate:
        return alone(tokens, alignment, tokenizer([""], special=options.special != "none"))
    if "order" not in options.ablate:
        return tokens, None
    # By the number alone, every sentence that is encoded by itself would be shuffled alike.
    keys = map(xxhash.xxh3_64_intdigest, map(str.encode, block["text"].to_pylist()), block["record"].to_pylist())
    fed, moved = shuffled(tokens, alignment, np.fromiter(keys, np.uint64), options.seed)
    return fed, None if options.unit == "sentence" else moved  # a text stays in its place


def lay_out_rows(block: pa.RecordBatch, tokenizer: Tokenizer, options: Options) -> Rows:
    tokens, long = fit_tokens(block, tokenizer, options)
    alignment = Alignment.of(block, tokens)
    fed, moved = rearranged(block, tokens, alignment, tokenizer, options)
    windows = Windows.cut(fed, options.max_length, earliest=options.causal)
    stretches = Stretches.of(windows, moved)
    if options.unit == "sentence":
        units = sentence_units(block, tokens, options)
    elif options.unit == "span":
        units = span_units(block, tokens)
    else:
        units = (word_units if options.unit == "word" else token_units)(block, tokens, alignment, tokenizer, options)

    firsts, stops = units.firsts, units.stops
    filled = firsts < stops
    valid = np.asarray(filled.any(axis=1))
    first = np.where(filled, firsts, len(tokens.ids)).min(axis=1, keepdims=True)
    positions = np.zeros(len(firsts), np.int32)
    positions[valid] = stretches.position(first[valid, 0])
    table = pa.RecordBatch.from_pydict(
        {
            "record": block["record"].take(units.records),
            "index": pa.array(places(np.bincount(units.records, minlength=len(block))), pa.int32()),
            "text": units.texts,
            "start": pa.array(units.starts, pa.int32()),
            "end": pa.array(units.ends, pa.int32()),
            "segment": pa.array(units.segments, pa.int8()),
            "position": pa.array(positions, mask=~valid),
            "n_tokens": pa.array((stops - firsts).sum(axis=1), pa.int32()),
            **units.columns,
        }
    )
    if options.pool in ("first", "last", "endpoints"):
        last = np.where(filled, stops - 1, 0).max(axis=1, keepdims=True)
        firsts = np.hstack({"first": [first], "last": [last], "endpoints": [first, last]}[options.pool])
        stops = firsts + valid[:, None]
    extents = text_runs(tokens) if options.unit == "sentence" else (units.firsts, units.stops)
    scored = extents
    if options.score and options.unit == "word":
        words = word_units(block, tokens, alignment.shared_out(tokens), tokenizer, options)
        scored = words.firsts, words.stops
    elif options.score and options.unit == "span":
        spans = alignment.shared_out(tokens).of_spans(block, tokens)
        scored = spans.firsts[:, None], spans.stops[:, None]
    if (kept := units.kept) is not None:
        table, firsts, stops = table.filter(kept), firsts[kept], stops[kept]
        extents, scored = ((bounds[0][kept], bounds[1][kept]) for bounds in (extents, scored))

    counts = {"records": len(block), "rows": len(table), "tokens": len(tokens.ids), "windowed": 0, "truncated": 0}
    counts["truncated" if options.long == "truncate" else "windowed"] = long
    counts["windowed"] *= "context" not in options.ablate
    counts |= _word_counts(block, tokens, alignment, tokenizer)
    counts["typed"] = int(np.count_nonzero(np.isin(tokens.ids, tokenizer.typed_ids) & ~tokens.special))
    apart = options.pool == "endpoints"
    return Rows(table, firsts, stops, extents, scored, apart, stretches, fed, windows, alignment, counts)


def _word_counts(block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer) -> dict[str, int]:
    kept = slice(None) if (marked := kept_words(block)) is None else marked
    firsts, stops = alignment.firsts[kept], alignment.stops[kept]
    unknown_before = offsets_of(tokens.ids == tokenizer.unknown_id)
    return {
        "words": len(firsts),
        "unknown": int(np.count_nonzero(unknown_before[stops] > unknown_before[firsts])),
        "dropped": int(np.count_nonzero(firsts == stops)),
    }
