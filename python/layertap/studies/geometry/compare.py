"""`layertap.compare`: measure how alike two stores of one corpus are.

The main measure is linear CKA (Kornblith et al. 2019): ‖cov(x, y)‖² / (‖cov(x, x)‖ ‖cov(y, y)‖), in Frobenius norms.
The covariances are summed as the rows stream by.
"""

import math
from collections.abc import Callable, Iterable, Sequence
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
from layertap.views.choices import transform_or_none
from layertap.views.compatibility import row_difference
from layertap.views.sampling import sample_rows
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import unit_rows
from layertap_kernels.moments import Covariance
from .measure import rank_words
from .results import Comparison, LayerComparison


@takes(CompareFlags)
def compare(flags: CompareFlags) -> Comparison:
    """Measure how alike two stores of one corpus are, layer by layer and across layers."""
    saver = Saver(flags)
    first, second = _common_rows(view_of(flags.first, flags.where), view_of(flags.second))
    first_fit_on, second_fit_on = _fit_on_each(flags.fit_on)
    first_spaces = transformed(raw_spaces(first, flags), flags.transform, first_fit_on)
    second_spaces = transformed(raw_spaces(second, flags), flags.transform, second_fit_on)
    has_words = first.options.unit != "sentence"
    vocabulary = Vocabulary(first, flags.match, None if has_words else ())
    require_a_pair(first, vocabulary.rows)
    pairs = _pair_layers(first_spaces, second_spaces)
    sample = sample_rows(first, flags.sample, flags.seed)

    # Progress is counted in the rows that are added to a covariance.
    covariances_on_sample = len(first_spaces) * len(second_spaces) + len(first_spaces) + len(second_spaces)
    total = 3 * len(pairs) * vocabulary.rows + covariances_on_sample * len(sample)
    with workers(f"Comparing {vocabulary.rows:,} rows", total, flags) as pool:
        tick = pool.ticker("by layer")
        by_layer = pool.run([partial(_compare_layers, *pair, vocabulary, flags, tick) for pair in pairs])
        across_layers = _cka_across_layers(first_spaces, second_spaces, sample, pool)

    result = Comparison(
        stores=(first.name, second.name),
        models=(first.model.name, second.model.name),
        transform=transform_or_none(flags.transform),
        rows=vocabulary.rows,
        layers=tuple(by_layer),
        first_layers=tuple(space.name for space in first_spaces),
        second_layers=tuple(space.name for space in second_spaces),
        cka=across_layers,
        cka_rows=len(sample),
    )
    return saver.save(result)


def _common_rows(first: View, second: View) -> tuple[View, View]:
    """Narrow two stores of the same rows to those that are selected, and have a vector, in both."""
    if difference := row_difference(first.whole, second.whole):
        raise InputError(
            f"{second.name} has other rows than {first.name}: {difference}. "
            "Extract the same input with the same --unit and filters."
        )
    first.require_vectors()
    second.require_vectors()
    mask = first.whole.valid & second.whole.valid
    for view in (first, second):
        if view.mask is not None:
            mask = mask & view.mask
    if mask.all():
        return first.whole, second.whole
    rows = np.flatnonzero(mask)
    return first.only(rows), second.only(rows)


def _fit_on_each(fit_on: Any) -> tuple[Any, Any]:
    """Return what each store's transform is fitted on. A single --fit-on serves both, and None is the store itself."""
    sources = list(fit_on) if isinstance(fit_on, list | tuple) else [fit_on]
    if len(sources) > 2:
        raise InputError(f"There are two stores and {len(sources)} --fit-on. Give one for each.")
    return (sources[0], sources[-1]) if sources else (None, None)


def _pair_layers(first: Sequence[Space], second: Sequence[Space]) -> list[tuple[Space, Space]]:
    """Pair the layers that have the same number.

    Layers are paired in order instead if each store has just one, or if the models differ in depth and the stores
    have equally many.
    """
    same_sites = [space.site for space in first] == [space.site for space in second]
    if same_sites and (len(first) == 1 or first[0].view.model.depth != second[0].view.model.depth):
        return list(zip(first, second, strict=True))
    pairs = [(one, other) for one in first for other in second if one.name == other.name]
    if not pairs:
        log.warning("The stores have no layer in common, so there is only the CKA across layers.")
    return pairs


def _compare_layers(
    first: Space, second: Space, vocabulary: Vocabulary, flags: CompareFlags, tick: Callable[[float], None]
) -> LayerComparison:
    """Compare two layers on all rows: by CKA and, if they have the same width, by each row's cosine."""
    read_first, read_second = first.reader().vectors, second.reader().vectors
    same_width = first.width == second.width
    cov_xy, cov_xx, cov_yy = Covariance(), Covariance(), Covariance()
    frequent_words = vocabulary.seen(flags.min_count) if same_width else 0
    cosine_sum = 0.0
    cosine_sums_by_word = np.zeros(frequent_words)
    for rows, batch in first.view.walk([vocabulary.column], first.block_rows):
        x, y = read_first(rows), read_second(rows)
        cov_xy.add(x, y)
        cov_xx.add(x)
        cov_yy.add(y)
        if same_width:
            cosines = np.vecdot(unit_rows(x), unit_rows(y))
            cosine_sum += cosines.sum(dtype=np.float64)
            words = vocabulary.numbers(batch)
            is_frequent = (words >= 0) & (words < frequent_words)
            cosine_sums_by_word += np.bincount(words[is_frequent], cosines[is_frequent], frequent_words)
        tick(3 * len(rows))
    return LayerComparison(
        layer=first.layer,
        site=first.site,
        second_layer=second.layer,
        cka=_cka(_norm(cov_xy), _norm(cov_xx), _norm(cov_yy)),
        cosine=float(cosine_sum / vocabulary.rows) if same_width else None,
        most_changed=rank_words(vocabulary, cosine_sums_by_word / vocabulary.counts[:frequent_words], flags.top),
    )


def _cka_across_layers(
    first: Sequence[Space], second: Sequence[Space], rows: Ints, pool: Workers
) -> tuple[tuple[float | None, ...], ...]:
    """Return the CKA between every layer of the first store and every layer of the second, on some rows."""
    tick = pool.ticker("across layers")
    jobs = [partial(_covariance_norms, space, second, rows, tick) for space in first]
    jobs += [partial(_covariance_norms, space, (), rows, tick) for space in second]
    norms = pool.run(jobs)
    second_norms = [own for own, _ in norms[len(first) :]]
    return tuple(
        tuple(_cka(xy, xx, yy) for xy, yy in zip(cross_norms, second_norms, strict=True))
        for xx, cross_norms in norms[: len(first)]
    )


def _covariance_norms(
    space: Space, others: Sequence[Space], rows: Ints, tick: Callable[[float], None]
) -> tuple[float, list[float]]:
    """Return the norm of a space's own covariance on some rows, and that of its covariance with each of the others."""
    blocks = np.array_split(rows, math.ceil(len(rows) / space.block_rows))
    own_vectors = list(map(space.reader().vectors, blocks))

    def norm_with(other_vectors: Iterable[Floats | None]) -> float:
        covariance = Covariance()
        for x, y in zip(own_vectors, other_vectors, strict=True):
            covariance.add(x, y)
            tick(len(x))
        return _norm(covariance)

    own_norm = norm_with([None] * len(blocks))  # without a y, it is the covariance of x with itself
    return own_norm, [norm_with(map(other.reader().vectors, blocks)) for other in others]


def _norm(covariance: Covariance) -> float:
    return float(np.linalg.norm(covariance.matrix()))


def _cka(xy: float, xx: float, yy: float) -> float | None:
    """Return the CKA from the norms of the three covariances, or None if either side is constant."""
    return finite(xy**2 / (xx * yy)) if xx and yy else None
