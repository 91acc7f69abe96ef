"""`layertap.senses`."""

from functools import partial

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.query import encode_word
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.workers import workers
from layertap.flags.studies import SensesFlags
from layertap.stores.store import view_of
from layertap.views.choices import unless_none
from layertap.views.compatibility import check_alike
from layertap.views.contexts import contexts_of
from layertap.views.selection import words_in_order
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import Match
from layertap_engine.config.declare import takes
from layertap_engine.config.taps import place_name
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .agreement import agreement
from .change import MOST_GROUPS
from .disambiguation import Disambiguation
from .induction import Induction, WordStudy
from .methods import settle_methods
from .results import LayerSenses, OneCluster, Senses
from .sheet import senses_sheet


@takes(SensesFlags)
def senses(flags: SensesFlags) -> Senses:
    """Cluster a word's occurrences in each layer, tell its senses apart, and measure their change."""
    word = flags.word
    if flags.words is not None:
        word, *others = words_in_order(flags.words, word or ())
        if others:
            raise InputError(
                "senses studies one word at a time. Run it for each, or map them all with `layertap report`."
            )
    _check_together(flags := flags.but(word=word))
    saver, view = Saver(flags), view_of(flags.store, flags.where)
    spaces, vocabulary = raw_spaces(view, flags), _vocabulary(view, flags.match, word)
    study, task, methods = None, None, list[str]()
    if flags.test is not None and flags.target:
        check_alike([view, other := view_of(flags.test, flags.where)])
        for space in spaces:
            space.on(other)
        task = Disambiguation(vocabulary, _vocabulary(other, flags.match, word), flags.target)
    if word is not None:
        rows = vocabulary.all_occurrences()[0]
        labels = Groups.of(view, rows, flags.target, "target") if flags.target else None
        groups = _groups(view, rows, flags.by) if flags.by else None
        query = (
            None
            if flags.sentence is None
            else encode_word(view, flags.sentence, _forms(view, rows, word), flags.match, flags.model)
        )
        study, methods = settle_methods(
            WordStudy(rows, flags.clusters, labels, groups, query, flags.top, flags.seed), spaces, flags
        )
    spaces = transformed(spaces, flags.transform, flags.fit_on)

    def job(space: Space) -> tuple[Induction | None, float | None]:
        tick = pool.ticker(f"layer {space.name}")
        induced = Induction(space, study, methods[spaces.index(space)], tick) if study else None
        found = induced, task.accuracy(space, tick) if task else None
        tick(1)
        return found

    count = len(study.rows) if study else task.trained if task else 0
    with workers(f"Studying {count:,} occurrence{'s' * (count > 1)}", len(spaces), flags) as pool:
        found = pool.run([partial(job, space) for space in spaces])
    contexts = contexts_of(view, np.concatenate([one.quoted for one, _ in found if one])) if study else {}
    described = tuple(
        one.describe(contexts, accuracy)
        if one
        else LayerSenses(space.layer, (), None, (), None, accuracy, (), (), (), space.site)
        for space, (one, accuracy) in zip(spaces, found, strict=True)
    )
    if flags.clusters and (short := [place_name(one) for one in described if len(one.senses) != flags.clusters]):
        message = "In layer %s, the occurrences are too few, or too alike, for %d clusters. They form one."
        log.warning(message, ", ".join(short), flags.clusters)
    last, truth = found[-1][0], study.target if study else None
    result = Senses(
        store=view.name,
        model=view.model.name,
        word=word,
        transform=unless_none(flags.transform),
        occurrences=count,
        accuracy=described[-1].accuracy,
        tested=task.tested if task else 0,
        unseen=task.unseen if task else 0,
        majority=task.majority if task else None,
        layers=described,
        rows=tuple(study.rows.tolist()) if study else (),
        assigned=tuple(last.assigned.tolist()) if last else (),
        points=tuple((x, y) for x, y in last.points.round(4).tolist()) if last else (),
        one_cluster=OneCluster(*agreement(np.zeros_like(truth.numbers), truth.numbers)) if truth else None,
    )
    return saver.save(result, senses_sheet)


def _check_together(flags: SensesFlags) -> None:
    if not isinstance(flags.word, str | None):
        raise InputError(f"--word cannot be {flags.word!r:.60}. Give one word, as a string.")
    if flags.test is not None and not flags.target:
        raise InputError("--test scores the senses in a column. Name it with --target.")
    if flags.model and flags.sentence is None and (flags.word is None or flags.method in ("linkage", "kmeans")):
        raise InputError("--model is for substitutes, and for running --sentence. Add that, or leave this out.")
    if flags.word is None and flags.test is None:
        raise InputError("Name a word with --word, or give --target and --test to disambiguate every word.")
    if flags.word is None and (given := flags.changed(["sentence", "by", "clusters", "method", "plot"])):
        raise InputError(f"--{given[0]} is about one word. Name it with --word.")


def _vocabulary(view: View, match: Match, word: str | None) -> Vocabulary:
    view.require_vectors()
    vocabulary = Vocabulary(view, match, None if word is None else [word])
    if word is not None:
        vocabulary.require(word, "--word")
    return vocabulary


def _forms(view: View, rows: Ints, word: str) -> list[str]:
    """A new sentence has no lemmas, so there the word is any spelling that it has in the store."""
    return [word, *view.only(rows).table(["text"])["text"].unique().to_pylist()]


def _groups(view: View, rows: Ints, by: str) -> Groups:
    groups = Groups.of(view, rows, by, "by")
    if not 2 <= (count := len(groups.names)) <= MOST_GROUPS:
        raise InputError(
            f"The word occurs with {count} value{'s' * (count > 1)} of {by}. Choose a --by with 2 to {MOST_GROUPS}."
        )
    if missing := np.count_nonzero(groups.numbers < 0):
        log.warning("%d occurrences have no %s. They are clustered, but are in no group.", missing, by)
    return groups
