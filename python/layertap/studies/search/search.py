"""`layertap.search`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from layertap.analysis.query import encode_word
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.flags.studies import SearchFlags
from layertap.stores.store import view_of
from layertap.views.choices import unless_none
from layertap.views.contexts import Context, contexts_of
from layertap.views.selection import parse_where
from layertap.views.view import View
from layertap_engine.config.declare import takes
from layertap_engine.store.tables import to_matrix
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError
from layertap_engine.system.hardware import usable_threads
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.nearest import Best, cosines_with
from .results import Hit, LayerSearch, Search


@takes(SearchFlags)
def search(flags: SearchFlags) -> Search:
    """The rows with the highest cosine to a `row`, or to a `word` in a new `sentence`; or the highest value in a `dim`.

    The search is exact, and streams the store. `where` chooses among the hits, and renumbers no row.
    """
    if [flags.row, flags.sentence, flags.dim].count(None) != 2:
        raise InputError("Say what to look for with one of --row N, --sentence TEXT --word WORD, and --dim D.")
    if flags.sentence is None and (unused := flags.changed(["word", "model"])):
        raise InputError(f"--{unused[0]} goes with --sentence. Add that, or leave this out.")
    given = view_of(flags.store)
    given.require_vectors()
    view = given.select(conditions) if (conditions := parse_where(flags.where)) else given
    spaces, query = raw_spaces(view, flags), _query(given, flags)
    if flags.dim is not None and flags.dim >= (narrowest := min(space.width for space in spaces)):
        raise InputError(f"--dim cannot be {flags.dim}. Choose from 0 to {narrowest - 1}, or other --sites.")
    found, left_out = [], query[1] if query and flags.row is not None else -1
    for space in (spaces := transformed(spaces, flags.transform, flags.fit_on)):
        vector = space.on(query[0]).reader().vectors(np.array([query[1]]))[0] if query else None
        score = _scorer(vector, flags.dim or 0)
        found.append(
            _best_rows(space, score, min(flags.top, max(1, len(view))), left_out, flags.threads or usable_threads())
        )
    contexts = contexts_of(view, np.concatenate([rows for rows, _ in found]))

    def hits(rows: Ints, scores: Floats) -> tuple[Hit, ...]:
        numbers = rows if given.chosen is None else np.searchsorted(given.numbers, rows)
        described = zip(numbers.tolist(), map(contexts.__getitem__, rows.tolist()), scores.tolist(), strict=True)
        return tuple(Hit(number, one.record, one.text, _quoted(one), score) for number, one, score in described)

    return Search(
        view.model.name,
        _quoted(contexts_of(query[0], np.array([query[1]]))[query[1]]) if query else f"dimension {flags.dim}",
        unless_none(flags.transform),
        tuple(LayerSearch(space.layer, space.site, hits(*own)) for space, own in zip(spaces, found, strict=True)),
    )


def _query(view: View, flags: SearchFlags) -> tuple[View, int] | None:
    """A whole store, and its row."""
    if flags.sentence is not None:
        if (view.options.unit == "sentence") == bool(flags.word):
            remedy = "Leave out --word." if flags.word else "Say which word of --sentence is meant, with --word."
            raise InputError(f"{view.name} has a row for each {view.options.unit}. {remedy}")
        return encode_word(view, flags.sentence, [flags.word or flags.sentence], "casefold", flags.model)
    if flags.row is None:
        return None
    if flags.row >= len(view):
        raise InputError(f"--row cannot be {flags.row}: {view.name} has {len(view):,} rows, counted from 0.")
    row = flags.row if view.chosen is None else int(view.numbers[flags.row])
    if not any(True for _ in view.only(np.array([row])).walk([], 1)):
        raise InputError(f"Row {flags.row} has no tokens, and so no vector. Choose another --row.")
    return view.whole, row


def _scorer(query: Floats | None, dim: int) -> Callable[[Stored], Floats]:
    if query is None:
        return lambda vectors: vectors[:, dim].astype(np.float32)
    return lambda vectors: cosines_with(vectors, query)


def _best_rows(
    space: Space, score: Callable[[Stored], Floats], top: int, left_out: int, threads: int
) -> tuple[Ints, Floats]:
    """One raw layer is scored where it lies. Anything else is put together first, a block at a time."""
    view, best = space.view, Best(top)
    read = space.reader() if space.scaling or len(space.layers) > 1 else None
    columns = ["n_tokens", *([] if read else [view.column(space.layers[0])])]

    def scored(piece: tuple[int, Bools, pa.RecordBatch]) -> tuple[Floats, int, Bools]:
        start, chosen, batch = piece
        allowed = chosen & (np.asarray(batch["n_tokens"]) > 0) & (np.arange(start, start + len(batch)) != left_out)
        if not read:
            return score(to_matrix(batch[columns[1]])), start, allowed
        scores, rows = np.zeros(len(batch), np.float32), np.flatnonzero(allowed)
        for first in range(0, len(rows), space.block_rows):
            block = rows[first : first + space.block_rows]
            scores[block] = score(read.vectors(start + block))
        return scores, start, allowed

    for offer in ahead(scored, view.masked(columns, mapped=True), min(threads, 8)):
        best.offer(*offer)
    return best.ranked()


def _quoted(context: Context) -> str:
    return f"{context.before}[{context.text}]{context.after}"
