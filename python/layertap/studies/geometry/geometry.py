"""`layertap.geometry`."""

import hashlib
from functools import partial

from layertap.analysis.anisotropy import require_a_pair
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.workers import workers
from layertap.flags.studies import GeometryFlags
from layertap.stores.store import Store, settle_transform, view_of
from layertap.views.choices import unless_none
from layertap.views.transforms import TransformSpec
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import PathLike, as_list
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError
from .measure import SpaceMeter
from .ratings import Ratings
from .results import Geometry, LayerGeometry
from .sheet import geometry_sheet
from .wordsim import WordSimilarity


@takes(GeometryFlags)
def geometry(flags: GeometryFlags) -> Geometry:
    """Isotropy and contextuality by layer, raw and under each transform."""
    if flags.min_count < 2:
        raise InputError("--min-count cannot be 1. A word needs two occurrences to be compared with itself.")
    seed, saver, view = flags.seed, Saver(flags), view_of(flags.store, flags.where)
    view.require_vectors()
    spaces, asked = (
        raw_spaces(view, flags),
        (name for name in as_list(unless_none(flags.transform)) if unless_none(name) is not None),
    )
    names = list(dict.fromkeys(TransformSpec.parse(name).name for name in asked))
    if not names:
        settle_transform(view, (), None, flags.fit_on)
    files = list(map(Ratings.read, dict.fromkeys(as_list(flags.wordsim or ()))))
    if files and view.options.unit == "token":
        raise InputError(
            f"--wordsim rates words, and {view.name} has a row for each token. "
            f"Make a store of words with: {view.command(unit='word')}"
        )
    whole_records = view.options.unit == "sentence"  # their texts count as words only in a word list
    rated = (word for file in files for pair in file.pairs for word in pair)
    vocabulary = Vocabulary(view, flags.match, rated if whole_records else None)
    require_a_pair(view, vocabulary.rows)
    similarity, words = WordSimilarity(files, vocabulary), 0 if whole_records else vocabulary.seen(flags.min_count)
    meter = SpaceMeter(vocabulary, similarity, words, flags.top, seed)
    variants = [transformed(spaces, name, flags.fit_on) for name in names]

    def job(space: Space, *others: Space) -> list[LayerGeometry]:
        tick = pool.ticker(f"layer {space.name}")
        raw, covariance = meter.measure(space, None, tick)
        measured = [raw]
        for other in others:
            known = other.scaling[space.layers[0]].carry(covariance) if len(space.layers) == 1 else None
            measured.append(meter.measure(other, known, tick)[0])
        return measured

    heading = f"Measuring {vocabulary.rows:,} rows: {', '.join(['raw', *names])}"
    with workers(heading, vocabulary.rows * len(spaces) * (1 + len(names)), flags) as pool:
        raw, *others = zip(
            *pool.run([partial(job, *alike) for alike in zip(spaces, *variants, strict=True)]), strict=True
        )
    result = Geometry(
        store=view.name,
        model=view.model.name,
        rows=vocabulary.rows,
        words=words,
        min_count=flags.min_count,
        seed=seed,
        wordsim=similarity.coverage,
        layers=raw,
        transformed=dict(zip(names, others, strict=True)),
        fingerprint=fingerprint_of(view, flags.fit_on),
    )
    return saver.save(result, geometry_sheet)


def fingerprint_of(view: View, fit_on: Store | PathLike | None) -> str:
    digest = hashlib.sha256()
    for one in (view, view.whole if fit_on is None else view_of(fit_on)):
        digest.update(repr((one.model.hash, one.options, one.contents.manifest.rows_hash)).encode())
        digest.update(b"" if one.mask is None else one.mask.tobytes())
    return digest.hexdigest()[:16]
