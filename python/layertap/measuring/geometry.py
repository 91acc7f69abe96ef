"""`layertap.geometry`."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial

from layertap.anisotropy import require_a_pair
from layertap.measuring.ratings import Ratings
from layertap.measuring.results import Geometry, LayerGeometry
from layertap.measuring.survey import Survey
from layertap.measuring.wordsim import WordSimilarity
from layertap.saving import Saver
from layertap.selection import Where
from layertap.spaces import Space, raw_spaces, transformed
from layertap.store import Store, settle_transform, view_of
from layertap.transforms import Transformer
from layertap.view import View
from layertap.vocabulary import Vocabulary
from layertap.workers import workers
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import Combine, Layers, Match, Transform, check_positive, check_seed
from layertap_engine.taps import Sites


def geometry(
    store: Store | PathLike,
    *,
    layers: Layers = "all",
    sites: Sites | None = None,
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | Iterable[Transform] | None = ("zscore",),
    fit_on: Store | PathLike | None = None,
    wordsim: PathLike | Iterable[PathLike] = (),
    match: Match = "casefold",
    min_count: int = 5,
    top: int = 5,
    seed: int = 0,
    threads: int | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Geometry:
    """Isotropy and contextuality by layer, raw and under each transform. The keywords are the command's flags."""
    check_positive("top", top or 0)
    check_positive("min-count", min_count or 0)
    if min_count < 2:
        raise InputError("--min-count cannot be 1. A word needs two occurrences to be compared with itself.")
    seed, saver = check_seed(seed), Saver(output, plot, overwrite=overwrite)
    view = view_of(store, where)
    view.require_vectors()
    spaces, names = raw_spaces(view, sites, layers, combine), _transform_names(transform)
    if not names:
        settle_transform(view, (), None, fit_on)
    files = list(
        map(Ratings.read, dict.fromkeys([wordsim] if isinstance(wordsim, str | os.PathLike) else wordsim or ()))
    )
    if files and view.options.unit == "token":
        raise InputError(
            f"--wordsim rates words, and {view.name} has a row for each token. "
            f"Make a store of words with: {view.command(unit='word')}"
        )
    whole_records = view.options.unit == "sentence"  # their texts count as words only in a word list
    rated = (word for file in files for pair in file.pairs for word in pair)
    vocabulary = Vocabulary(view, match, rated if whole_records else None)
    require_a_pair(view, vocabulary.rows)
    similarity, words = WordSimilarity(files, vocabulary), 0 if whole_records else vocabulary.seen(min_count)
    survey = Survey(vocabulary, similarity, words, top, seed)
    variants = [transformed(spaces, name, fit_on) for name in names]

    def job(space: Space, *others: Space) -> list[LayerGeometry]:
        tick = pool.ticker(f"layer {space.name}")
        raw, covariance = survey.measure(space, None, tick)
        measured = [raw]
        for other in others:
            known = other.scaling[space.layers[0]].carry(covariance) if len(space.layers) == 1 else None
            measured.append(survey.measure(other, known, tick)[0])
        return measured

    heading = f"Measuring {vocabulary.rows:,} rows: {', '.join(['raw', *names])}"
    with workers(heading, vocabulary.rows * len(spaces) * (1 + len(names)), threads, quiet=quiet) as pool:
        raw, *others = zip(*pool.run([partial(job, *own) for own in zip(spaces, *variants, strict=True)]), strict=True)
    return saver.save(
        Geometry(
            store=view.name,
            model=view.model.name,
            rows=vocabulary.rows,
            words=words,
            min_count=min_count,
            seed=seed,
            wordsim=similarity.coverage,
            layers=raw,
            transformed=dict(zip(names, others, strict=True)),
            fingerprint=fingerprint_of(view, fit_on),
        )
    )


def fingerprint_of(view: View, fit_on: Store | PathLike | None) -> str:
    digest = hashlib.sha256()
    for own in (view, view.whole if fit_on is None else view_of(fit_on)):
        digest.update(repr((own.model.hash, own.options, own.contents.manifest.rows_hash)).encode())
        digest.update(b"" if own.mask is None else own.mask.tobytes())
    return digest.hexdigest()[:16]


def _transform_names(transform: Transform | Iterable[Transform] | None) -> list[str]:
    asked = transform if isinstance(transform, Iterable) and not isinstance(transform, str) else [transform]
    return list(dict.fromkeys(str(Transformer.parse(name)) for name in asked if name not in (None, "none")))
