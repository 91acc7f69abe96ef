"""`layertap.geometry`: settle what to measure, and measure each layer, raw and under each transform."""

import hashlib
from collections.abc import Sequence
from functools import partial

import msgspec

from layertap.analysis.anisotropy import require_a_pair
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.workers import workers
from layertap.flags.studies import GeometryFlags
from layertap.stores.store import Store, settle_transform, view_of
from layertap.views.choices import transform_or_none
from layertap.views.transforms import TransformSpec
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import PathLike, as_list
from layertap_engine.config.declare import takes
from layertap_engine.config.options import Options
from layertap_engine.system.errors import InputError
from .measure import SpaceMeter
from .results import Geometry, LayerGeometry
from .wordsim import Ratings, WordSimilarity

_ALWAYS_HASHED = ("spans", "sites", "ablate", "seed")
"""The options that are in a fingerprint even at their defaults, as they are in those that saved results hold."""


@takes(GeometryFlags)
def geometry(flags: GeometryFlags) -> Geometry:
    """Measure each layer's isotropy and contextuality, raw and under each transform."""
    if flags.min_count < 2:
        raise InputError("--min-count cannot be 1. A word needs two occurrences to be compared with itself.")
    saver = Saver(flags)
    view = view_of(flags.store, flags.where)
    view.require_vectors()
    spaces = raw_spaces(view, flags)
    transforms = _transform_names(view, flags)
    ratings = _read_ratings(view, flags)

    if view.options.unit == "sentence":
        # A whole record counts as a word only if it is rated, as in a store made from a word list.
        vocabulary = Vocabulary(view, flags.match, (word for file in ratings for pair in file.pairs for word in pair))
        frequent_words = 0
    else:
        vocabulary = Vocabulary(view, flags.match)
        frequent_words = vocabulary.seen(flags.min_count)
    require_a_pair(view, vocabulary.rows)
    word_similarity = WordSimilarity(ratings, vocabulary)
    meter = SpaceMeter(vocabulary, word_similarity, frequent_words, flags.top, flags.seed)
    raw, *under_transforms = _measure_spaces(meter, spaces, transforms, vocabulary.rows, flags)

    result = Geometry(
        store=view.name,
        model=view.model.name,
        rows=vocabulary.rows,
        words=frequent_words,
        min_count=flags.min_count,
        seed=flags.seed,
        wordsim=word_similarity.coverage,
        layers=raw,
        transformed=dict(zip(transforms, under_transforms, strict=True)),
        fingerprint=fingerprint_of(view, flags.fit_on),
    )
    return saver.save(result)


def _transform_names(view: View, flags: GeometryFlags) -> list[str]:
    """Return the transforms to measure beside the raw vectors, each once and in its standard spelling."""
    given = [name for name in as_list(transform_or_none(flags.transform)) if transform_or_none(name) is not None]
    if not given:
        settle_transform(view, (), None, flags.fit_on)  # this refuses --fit-on, which would do nothing
    return list(dict.fromkeys(TransformSpec.parse(name).name for name in given))


def _read_ratings(view: View, flags: GeometryFlags) -> list[Ratings]:
    ratings = [Ratings.read(path) for path in dict.fromkeys(as_list(flags.wordsim or ()))]
    if ratings and view.options.unit == "token":
        raise InputError(
            f"--wordsim rates words, and {view.name} has a row for each token. "
            f"Make a store of words with: {view.command(unit='word')}"
        )
    return ratings


def _measure_spaces(
    meter: SpaceMeter, spaces: Sequence[Space], transforms: Sequence[str], rows: int, flags: GeometryFlags
) -> list[tuple[LayerGeometry, ...]]:
    """Return the measures of all layers: first raw, and then under each transform. Each layer runs on one core."""
    by_transform = [transformed(spaces, name, flags.fit_on) for name in transforms]

    def measure_layer(raw: Space, *variants: Space) -> list[LayerGeometry]:
        tick = pool.ticker(f"layer {raw.name}")
        raw_measures, raw_covariance = meter.measure(raw, None, tick)
        measures = [raw_measures]
        for variant in variants:
            covariance = None
            if len(raw.layers) == 1:  # a transform of one layer is linear, so its covariance follows from the raw one
                covariance = variant.scaling[raw.layers[0]].carry(raw_covariance)
            measures.append(meter.measure(variant, covariance, tick)[0])
        return measures

    heading = f"Measuring {rows:,} rows: {', '.join(['raw', *transforms])}"
    with workers(heading, rows * len(spaces) * (1 + len(transforms)), flags) as pool:
        jobs = [partial(measure_layer, *versions) for versions in zip(spaces, *by_transform, strict=True)]
        by_layer = pool.run(jobs)
    return list(zip(*by_layer, strict=True))


def fingerprint_of(view: View, fit_on: Store | PathLike | None) -> str:
    """Return a hash of the vectors that are measured, and of those that the transforms are fitted on.

    `report` reuses a saved result that has the same fingerprint, so the text that is hashed cannot change.
    """
    digest = hashlib.sha256()
    for source in (view, view.whole if fit_on is None else view_of(fit_on)):
        rows_hash = source.contents.manifest.rows_hash
        digest.update(f"({source.model.hash!r}, {_options_text(source.options)}, {rows_hash!r})".encode())
        if source.mask is not None:
            digest.update(source.mask.tobytes())
    return digest.hexdigest()[:16]


def _options_text(options: Options) -> str:
    """Spell out the options that differ from their defaults, so that adding a field to `Options` changes no hash."""
    shown = []
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        if field.required or field.name in _ALWAYS_HASHED or (value or None) != (field.default or None):
            shown.append(f"{field.name}={value!r}")
    return f"Options({', '.join(shown)})"
