"""`layertap.compare`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from layertap.analysis.anisotropy import require_a_pair
from layertap.analysis.results import finite
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.workers import Workers, workers
from layertap.flags.studies import CompareFlags
from layertap.stores.store import view_of
from layertap.views.choices import unless_none
from layertap.views.compatibility import row_difference
from layertap.views.sampling import sample_rows
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from layertap_kernels.cosines import unit_rows
from layertap_kernels.covariance import Covariance
from .cka import cka, size_of, sizes_on
from .contextuality import lowest_words
from .results import Comparison, LayerComparison
from .sheet import comparison_sheet


@takes(CompareFlags)
def compare(flags: CompareFlags) -> Comparison:
    """How alike two stores of one corpus are, by layer and across layers."""
    seed, saver = flags.seed, Saver(flags)
    views = _common_rows(view_of(flags.first, flags.where), view_of(flags.second))
    sources: list[Any] = list(flags.fit_on) if isinstance(flags.fit_on, list | tuple) else [flags.fit_on]
    if len(sources) > 2:
        raise InputError(f"There are two stores and {len(sources)} --fit-on. Give one for each.")
    ours, theirs = (
        transformed(raw_spaces(view, flags), flags.transform, source)
        for view, source in zip(views, (sources or [None]) * 2, strict=False)
    )
    vocabulary = Vocabulary(views[0], flags.match, () if views[0].options.unit == "sentence" else None)
    require_a_pair(views[0], vocabulary.rows)
    pairs, rows = _pair_up(ours, theirs), sample_rows(views[0], flags.sample, seed)

    total = 3 * len(pairs) * vocabulary.rows + (len(ours) * (1 + len(theirs)) + len(theirs)) * len(rows)
    with workers(f"Comparing {vocabulary.rows:,} rows", total, flags) as pool:
        by_layer = pool.run(
            [
                partial(_compare_pair, *pair, vocabulary, flags.min_count, flags.top, pool.ticker("by layer"))
                for pair in pairs
            ]
        )
        across = _across(ours, theirs, rows, pool)
    result = Comparison(
        stores=(views[0].name, views[1].name),
        models=(views[0].model.name, views[1].model.name),
        transform=unless_none(flags.transform),
        rows=vocabulary.rows,
        layers=tuple(by_layer),
        first_layers=tuple(space.name for space in ours),
        second_layers=tuple(space.name for space in theirs),
        cka=across,
        cka_rows=len(rows),
    )
    return saver.save(result, comparison_sheet)


def _common_rows(first: View, second: View) -> list[View]:
    if difference := row_difference(first.whole, second.whole):
        raise InputError(
            f"{second.name} has other rows than {first.name}: {difference}. "
            "Extract the same input with the same --unit and filters."
        )
    first.require_vectors()
    second.require_vectors()
    mask = first.whole.valid & second.whole.valid
    for view in (first, second):
        mask = mask if view.mask is None else mask & view.mask
    return [view.whole if mask.all() else view.only(np.flatnonzero(mask)) for view in (first, second)]


def _pair_up(ours: Sequence[Space], theirs: Sequence[Space]) -> list[tuple[Space, Space]]:
    """Layers of the same number. One with one, or equally many of models of two depths, are paired in order."""
    alike = [space.site for space in ours] == [space.site for space in theirs]
    if alike and (len(ours) == 1 or ours[0].view.model.depth != theirs[0].view.model.depth):
        return list(zip(ours, theirs, strict=True))
    if not (pairs := [(one, other) for one in ours for other in theirs if one.name == other.name]):
        log.warning("The stores have no layer in common, so there is only the CKA across layers.")
    return pairs


def _compare_pair(
    ours: Space, theirs: Space, vocabulary: Vocabulary, min_count: int, top: int, tick: Callable[[float], None]
) -> LayerComparison:
    readers, comparable = (ours.reader(), theirs.reader()), ours.width == theirs.width
    crossed, first, second = Covariance(), Covariance(), Covariance()
    total, by_word = 0.0, np.zeros(vocabulary.seen(min_count) if comparable else 0)
    for rows, batch in ours.view.walk([vocabulary.column], ours.block_rows):
        x, y = (reader.vectors(rows) for reader in readers)
        crossed.add(x, y)
        first.add(x)
        second.add(y)
        if comparable:
            cosines, words = np.vecdot(unit_rows(x), unit_rows(y)), vocabulary.numbers(batch)
            counted = (words >= 0) & (words < len(by_word))
            total += cosines.sum(dtype=np.float64)
            by_word += np.bincount(words[counted], cosines[counted], len(by_word))
        tick(3 * len(rows))
    return LayerComparison(
        layer=ours.layer,
        site=ours.site,
        second_layer=theirs.layer,
        cka=finite(cka(*map(size_of, (crossed, first, second)))),
        cosine=float(total / vocabulary.rows) if comparable else None,
        most_changed=lowest_words(vocabulary, by_word / vocabulary.counts[: len(by_word)], top),
    )


def _across(
    ours: Sequence[Space], theirs: Sequence[Space], rows: Ints, pool: Workers
) -> tuple[tuple[float | None, ...], ...]:
    tick = pool.ticker("across layers")
    jobs = [(space, theirs) for space in ours] + [(space, ()) for space in theirs]
    sizes = pool.run([partial(sizes_on, rows, space, others, tick) for space, others in jobs])
    return tuple(
        tuple(finite(cka(one, size, other)) for one, (other,) in zip(crossed, sizes[len(ours) :], strict=True))
        for size, *crossed in sizes[: len(ours)]
    )
