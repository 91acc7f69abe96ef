"""`layertap.senses`."""

import logging
from functools import partial

import numpy as np

from layertap.alignment import check_alike
from layertap.meanings.change import MOST_GROUPS
from layertap.meanings.contexts import contexts_of
from layertap.meanings.disambiguation import Disambiguation
from layertap.meanings.induction import Induction, Question
from layertap.meanings.labels import Labels
from layertap.meanings.query import encode_word
from layertap.meanings.results import LayerSenses, Senses
from layertap.saving import Saver
from layertap.selection import Where
from layertap.spaces import Space, raw_spaces, transformed
from layertap.store import Store, view_of
from layertap.view import View
from layertap.vocabulary import Vocabulary
from layertap.workers import workers
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.options import Combine, Layers, Match, Transform, check_positive, check_seed
from layertap_engine.taps import Sites
from layertap_kernels.arrays import Ints

log = logging.getLogger("layertap")


def senses(
    store: Store | PathLike,
    *,
    word: str | None = None,
    match: Match = "casefold",
    clusters: int | None = None,
    target: str | None = None,
    test: Store | PathLike | None = None,
    by: str | None = None,
    sentence: str | None = None,
    model: PathLike | None = None,
    layers: Layers = "all",
    sites: Sites | None = None,
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    top: int = 3,
    seed: int = 0,
    threads: int | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Senses:
    """Cluster a word's occurrences in each layer. The keywords are the flags of `layertap senses`.

    `target` and `test` add disambiguation, which without a `word` covers every word that has a target. `by` adds the
    change between groups, and `sentence` the occurrences nearest to the word in it.
    """
    check_positive("top", top or 0)
    check_positive("clusters", clusters)
    _check_together(word, target, test, sentence, model, by=by, clusters=clusters, plot=plot)
    seed, saver = check_seed(seed), Saver(output, plot, overwrite=overwrite)
    view = view_of(store, where)
    spaces, vocabulary = raw_spaces(view, sites, layers, combine), _vocabulary(view, match, word)
    question, task = None, None
    if test is not None and target:
        check_alike([view, other := view_of(test, where)])
        for space in spaces:
            space.on(other)
        task = Disambiguation(vocabulary, _vocabulary(other, match, word), target)
    if word is not None:
        rows = vocabulary.all_occurrences()[0]
        labels = Labels.of(view, rows, target, "target") if target else None
        groups = _groups(view, rows, by) if by else None
        query = None if sentence is None else encode_word(view, sentence, _forms(view, rows, word), match, model)
        question = Question(rows, clusters, labels, groups, query, top, seed)
    spaces = transformed(spaces, transform, fit_on)

    def job(space: Space) -> tuple[Induction | None, float | None]:
        tick = pool.ticker(f"layer {space.name}")
        found = Induction(space, question, tick) if question else None, task.accuracy(space, tick) if task else None
        tick(1)
        return found

    count = len(question.rows) if question else task.trained if task else 0
    with workers(f"Studying {count:,} occurrence{'s' * (count > 1)}", len(spaces), threads, quiet=quiet) as pool:
        found = pool.run([partial(job, space) for space in spaces])
    contexts = contexts_of(view, np.concatenate([one.quoted for one, _ in found if one])) if question else {}
    described = tuple(
        one.describe(contexts, accuracy)
        if one
        else LayerSenses(space.layer, (), None, (), None, accuracy, (), (), (), space.site)
        for space, (one, accuracy) in zip(spaces, found, strict=True)
    )
    if clusters and len(described[-1].senses) != clusters:
        log.warning("The occurrences are too few, or too alike, for %d clusters. They form one.", clusters)
    last = found[-1][0]
    return saver.save(
        Senses(
            store=view.name,
            model=view.model.name,
            word=word,
            transform=transform,
            occurrences=count,
            accuracy=described[-1].accuracy,
            tested=task.tested if task else 0,
            unseen=task.unseen if task else 0,
            majority=task.majority if task else None,
            layers=described,
            rows=tuple(question.rows.tolist()) if question else (),
            assigned=tuple(last.assigned.tolist()) if last else (),
            points=tuple((x, y) for x, y in last.points.round(4).tolist()) if last else (),
        )
    )


def _check_together(
    word: object, target: object, test: object, sentence: object, model: object, **others: object
) -> None:
    if not isinstance(word, str | None):
        raise InputError(f"--word cannot be {word!r:.60}. Give one word, as a string.")
    if test is not None and not target:
        raise InputError("--test scores the senses in a column. Name it with --target.")
    if model and sentence is None:
        raise InputError("--model is for running --sentence. Add that, or leave this out.")
    if word is None and test is None:
        raise InputError("Name a word with --word, or give --target and --test to disambiguate every word.")
    for flag, value in {"sentence": sentence, **others}.items():
        if value and word is None:
            raise InputError(f"--{flag} is about one word. Name it with --word.")


def _vocabulary(view: View, match: Match, word: str | None) -> Vocabulary:
    view.require_vectors()
    vocabulary = Vocabulary(view, match, None if word is None else [word])
    if word is not None:
        vocabulary.require(word, "--word")
    return vocabulary


def _forms(view: View, rows: Ints, word: str) -> list[str]:
    """A new sentence has no lemmas, so there the word is any spelling that it has in the store."""
    return [word, *view.only(rows).table(["text"])["text"].unique().to_pylist()]


def _groups(view: View, rows: Ints, by: str) -> Labels:
    groups = Labels.of(view, rows, by, "by")
    if not 2 <= (count := len(groups.names)) <= MOST_GROUPS:
        raise InputError(
            f"The word occurs with {count} value{'s' * (count > 1)} of {by}. Choose a --by with 2 to {MOST_GROUPS}."
        )
    if missing := np.count_nonzero(groups.numbers < 0):
        log.warning("%d occurrences have no %s. They are clustered, but are in no group.", missing, by)
    return groups
