"""`layertap.search`: score every row of a store as it streams by, and keep the best."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layertap.analysis.raw_text import encode_word
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.flags.studies import SearchFlags
from layertap.stores.store import view_of
from layertap.views.choices import transform_or_none
from layertap.views.contexts import Context, contexts_of
from layertap.views.reader import StoredRows
from layertap.views.selection import parse_where
from layertap.views.view import View
from layertap_engine.config.declare import takes
from layertap_engine.system.cpus import map_ahead, usable_threads
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.cosines import TopScores, cosines_with
from .results import Hit, LayerSearch, Search

_MAX_THREADS = 8


class _Query(NamedTuple):
    """The row whose neighbours are sought."""

    view: View
    """A whole store: the one that is searched or, for --sentence, a store of that sentence."""
    row: int


@takes(SearchFlags)
def search(flags: SearchFlags) -> Search:
    """Find the rows with the highest cosine to a `row` or to a `word` in a new `sentence`, or the highest in a `dim`.

    The search is exact, and streams the store. `where` limits which rows can be found, and does not renumber them.
    """
    _check_flags(flags)
    saver = Saver(flags)
    store = view_of(flags.store)
    store.require_vectors()
    conditions = parse_where(flags.where)
    searched = store.select(conditions) if conditions else store
    spaces = raw_spaces(searched, _with_default_layers(flags, store))
    query = _find_query(store, flags)
    width = min(space.width for space in spaces)
    if flags.dim is not None and flags.dim >= width:
        raise InputError(f"--dim cannot be {flags.dim}. Choose from 0 to {width - 1}, or other --sites.")
    spaces = transformed(spaces, flags.transform, flags.fit_on)

    top = min(flags.top, max(1, len(searched)))
    own_row = query.row if query and flags.row is not None else -1  # a row is never its own hit
    threads = min(flags.threads or usable_threads(), _MAX_THREADS)
    found = [_best_rows(space, _scorer(space, query, flags.dim), top, own_row, threads) for space in spaces]

    contexts = contexts_of(searched, np.concatenate([rows for rows, _ in found]))
    layers = tuple(
        LayerSearch(space.layer, space.site, _hits(store, rows, scores, contexts))
        for space, (rows, scores) in zip(spaces, found, strict=True)
    )
    sought = contexts_of(query.view, np.array([query.row]))[query.row] if query else None
    result = Search(
        model=searched.model.name,
        query=_bracketed(sought) if sought else f"dimension {flags.dim}",
        transform=transform_or_none(flags.transform),
        layers=layers,
        text=sought.text if sought else None,
    )
    return saver.save(result)


def _check_flags(flags: SearchFlags) -> None:
    queries = [value for value in (flags.row, flags.sentence, flags.dim) if value is not None]
    if len(queries) != 1:
        raise InputError("Say what to look for with one of --row N, --sentence TEXT --word WORD, and --dim D.")
    if flags.sentence is None and (unused := flags.changed(["word", "model"])):
        raise InputError(f"--{unused[0]} goes with --sentence. Add that, or leave this out.")


def _with_default_layers(flags: SearchFlags, store: View) -> SearchFlags:
    """Under a recipe, the last layer is the model's sentence embedding. Search only that, unless the flags choose."""
    depth = store.model.depth
    has_embedding = store.options.recipe and store.site == "layer" and depth in store.layers
    if has_embedding and not any(map(flags.is_given, ["layers", "sites", "combine"])):
        return flags.but(layers=depth)
    return flags


def _find_query(store: View, flags: SearchFlags) -> _Query | None:
    """Return the row that --row or --sentence names, or None for --dim."""
    if flags.sentence is not None:
        needs_word = store.options.unit not in ("sentence", "turn")
        if needs_word != bool(flags.word):
            remedy = "Say which word of --sentence is meant, with --word." if needs_word else "Leave out --word."
            raise InputError(f"{store.name} has a row for each {store.options.unit}. {remedy}")
        return _Query(*encode_word(store, flags.sentence, [flags.word or flags.sentence], "casefold", flags.model))
    if flags.row is None:
        return None
    if flags.row >= len(store):
        raise InputError(f"--row cannot be {flags.row}: {store.name} has {len(store):,} rows, counted from 0.")
    row = flags.row if store.chosen is None else int(store.numbers[flags.row])
    has_vector = any(True for _ in store.only(np.array([row])).walk([], 1))  # a walk skips rows that have none
    if not has_vector:
        raise InputError(f"Row {flags.row} has no tokens, and so no vector. Choose another --row.")
    return _Query(store.whole, row)


def _scorer(space: Space, query: _Query | None, dim: int | None) -> Callable[[Stored], Floats]:
    """Return a function that scores vectors: by their cosine with the query, or else by their value in `dim`."""
    if query is None:
        return lambda vectors: vectors[:, dim].astype(np.float32)
    query_vector = space.on(query.view).reader().vectors(np.array([query.row]))[0]
    return lambda vectors: cosines_with(vectors, query_vector)


def _best_rows(
    space: Space, score: Callable[[Stored], Floats], top: int, excluded_row: int, threads: int
) -> tuple[Ints, Floats]:
    """Return the best rows, as numbered in the whole store, and their scores.

    A single raw layer is scored in place, with no copy. Transformed or combined layers are built a block at a time.
    """
    reader = space.reader() if space.scaling or len(space.layers) > 1 else None

    def score_chunk(chunk: StoredRows) -> tuple[Floats, int, Bools]:
        """Return the scores of consecutive rows, the number of the first, and whether each row may be a hit."""
        first_row = int(chunk.rows[0])
        scores = np.zeros(chunk.rows[-1] + 1 - first_row, np.float32)
        n_tokens = chunk.arrays[-1]
        rows = chunk.rows[(n_tokens > 0) & (chunk.rows != excluded_row)]
        if reader:
            for start in range(0, len(rows), space.block_rows):
                block = rows[start : start + space.block_rows]
                scores[block - first_row] = score(reader.vectors(block))
        else:
            scores[chunk.rows - first_row] = score(chunk.arrays[0])
        allowed = np.zeros(len(scores), bool)
        allowed[rows - first_row] = True
        return scores, first_row, allowed

    chunks = space.view.scan_vectors([] if reader else space.layers)
    best = TopScores(top)
    for scores, first_row, allowed in map_ahead(score_chunk, chunks, threads):
        best.offer(scores, first_row, allowed)
    return best.ranked()


def _hits(store: View, rows: Ints, scores: Floats, contexts: dict[int, Context]) -> tuple[Hit, ...]:
    """Describe some rows of the whole store. If the caller gave a selection from it, a hit has its number there."""
    numbers = rows if store.chosen is None else np.searchsorted(store.numbers, rows)
    hits = []
    for row, number, score in zip(rows.tolist(), numbers.tolist(), scores.tolist(), strict=True):
        context = contexts[row]
        hits.append(Hit(number, context.record, context.text, _bracketed(context), score))
    return tuple(hits)


def _bracketed(context: Context) -> str:
    return f"{context.before}[{context.text}]{context.after}"
