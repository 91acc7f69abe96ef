"""`layertap.senses`: settle what is asked, and run sense induction and disambiguation in each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.periods import Periods
from layertap.analysis.raw_text import encode_word
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.usages import Sampling, sample_usages
from layertap.analysis.workers import workers
from layertap.flags.studies import SensesFlags
from layertap.stores.store import view_of
from layertap.views.choices import transform_or_none
from layertap.views.compatibility import check_alike
from layertap.views.contexts import contexts_of
from layertap.views.selection import words_in_order
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import place_name
from layertap_engine.models.model import Model
from layertap_engine.pipeline.extractor import reload_model
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .disambiguation import Disambiguation
from .induction import Induction, WordStudy, agreement
from .results import LayerSenses, OneCluster, Senses
from .substitutes import Substitutes, has_substitutes

_MAX_GROUPS = 1000
_SUBSTITUTES_TO_CLUSTER = 500
"""How many occurrences the model is run on, if their substitutes are clustered."""
_SUBSTITUTES_TO_NAME = 100
"""How many occurrences the model is run on, if their substitutes only name the clusters."""


@dataclass(frozen=True, eq=False)
class _Findings:
    """What was found in one space."""

    space: Space
    induction: Induction | None
    """The word's clusters. It is None without --word."""
    accuracy: float | None
    """The accuracy of disambiguation. It is None without --test."""


@takes(SensesFlags)
def senses(flags: SensesFlags) -> Senses:
    """Cluster a word's occurrences in each layer, tell its senses apart, and measure their change."""
    flags = flags.but(word=_the_word(flags))
    _check_flags(flags)
    saver = Saver(flags)
    view = view_of(flags.store, flags.where)
    spaces = raw_spaces(view, flags)
    vocabulary = _vocabulary(view, flags)
    disambiguation = _prepare_disambiguation(vocabulary, spaces, flags)
    study = _prepare_word_study(vocabulary, spaces, flags)
    occurrences = len(study.rows) if study else disambiguation.trained if disambiguation else 0

    spaces = transformed(spaces, flags.transform, flags.fit_on)
    findings = _study_spaces(spaces, study, disambiguation, occurrences, flags)
    layers = _describe_layers(view, findings)
    _warn_of_too_few_clusters(layers, flags.clusters)

    last = findings[-1].induction
    result = Senses(
        store=view.name,
        model=view.model.name,
        word=flags.word,
        transform=transform_or_none(flags.transform),
        occurrences=occurrences,
        accuracy=layers[-1].accuracy,
        tested=disambiguation.tested if disambiguation else 0,
        unseen=disambiguation.unseen if disambiguation else 0,
        majority=disambiguation.majority if disambiguation else None,
        layers=layers,
        rows=tuple(study.rows.tolist()) if study else (),
        assigned=tuple(last.assigned.tolist()) if last else (),
        points=tuple((x, y) for x, y in last.points.round(4).tolist()) if last else (),
        one_cluster=_one_cluster_scores(study.gold) if study and study.gold else None,
    )
    return saver.save(result)


def _the_word(flags: SensesFlags) -> str | None:
    """Return the word that --word or --words names."""
    if flags.words is None:
        return flags.word
    word, *others = words_in_order(flags.words, flags.word or ())
    if others:
        raise InputError("senses studies one word at a time. Run it for each, or map them all with `layertap report`.")
    return word


def _check_flags(flags: SensesFlags) -> None:
    if flags.test is not None and not flags.target:
        raise InputError("--test scores the senses in a column. Name it with --target.")
    if flags.model and flags.sentence is None and (flags.word is None or flags.method in ("linkage", "kmeans")):
        raise InputError("--model is for substitutes, and for running --sentence. Add that, or leave this out.")
    if flags.word is None and flags.test is None:
        raise InputError("Name a word with --word, or give --target and --test to disambiguate every word.")
    if flags.word is None and (given := flags.changed(["sentence", "by", "clusters", "method", "plot"])):
        raise InputError(f"--{given[0]} is about one word. Name it with --word.")


def _vocabulary(view: View, flags: SensesFlags) -> Vocabulary:
    """Return the words to study in a store: --word, which must occur there, or else all of them."""
    view.require_vectors()
    if flags.word is None:
        return Vocabulary(view, flags.match)
    vocabulary = Vocabulary(view, flags.match, [flags.word])
    vocabulary.require(flags.word, "--word")
    return vocabulary


def _prepare_disambiguation(train: Vocabulary, spaces: Sequence[Space], flags: SensesFlags) -> Disambiguation | None:
    """Open the --test store, and match its occurrences with the training senses. Return None without --test."""
    if flags.test is None or not flags.target:
        return None
    test = view_of(flags.test, flags.where)
    check_alike([train.view, test])
    for space in spaces:
        space.on(test)  # this fails early if the test store lacks a layer
    return Disambiguation(train, _vocabulary(test, flags), flags.target)


def _prepare_word_study(vocabulary: Vocabulary, spaces: Sequence[Space], flags: SensesFlags) -> WordStudy | None:
    """Gather what every layer's clustering needs, running the model where necessary. Return None without --word."""
    if flags.word is None:
        return None
    view = vocabulary.view
    rows = vocabulary.all_occurrences()[0]
    gold = Groups.of(view, rows, flags.target, "target") if flags.target else None
    groups = usages = None
    if flags.by:
        periods = Periods.of(vocabulary.view.only(rows), flags.by).without_missing()
        groups = _groups(view, rows, periods)
        sampling = Sampling(min_texts=2, seed=flags.seed)  # as in `change`, but any two groups of two texts will do
        usages = sample_usages(vocabulary, np.array([0]), periods, sampling).usages.get(0)
    query = None
    if flags.sentence is not None:
        # A new sentence has no lemmas, so there the word is any spelling that it has in the store.
        spellings = view.only(rows).table(["text"])["text"].unique().to_pylist()
        query = encode_word(view, flags.sentence, [flags.word, *spellings], flags.match, flags.model)
    study = WordStudy(rows, flags.clusters, gold, groups, usages, query, flags.top, flags.seed)
    return replace(study, substitutes=_find_substitutes(study, spaces, flags))


def _groups(view: View, rows: Ints, periods: Periods) -> Groups:
    by = periods.column
    groups = Groups.of(view, rows, by, "by").only(periods.names)
    count = len(groups.names)
    if not 2 <= count <= _MAX_GROUPS:
        values = "1 value" if count == 1 else f"{count} values"
        raise InputError(f"The word occurs with {values} of {by}. Choose a --by with 2 to {_MAX_GROUPS}.")
    if missing := np.count_nonzero(groups.numbers < 0):
        log.warning("%d occurrences have no %s. They are clustered, but are in no group.", missing, by)
    return groups


def _find_substitutes(study: WordStudy, spaces: Sequence[Space], flags: SensesFlags) -> Substitutes | None:
    """Run the store's model on a sample of the occurrences. Return None if substitutes are unwanted or impossible."""
    if flags.method in ("linkage", "kmeans"):
        return None
    view = spaces[0].view
    try:
        model = _masked_model(view, flags)
    except InputError as error:
        if flags.method == "substitutes" or flags.model:
            raise
        log.warning("There are no substitutes, so every layer is clustered by linkage. %s", error)
        return None
    if not (model and model.head):
        if flags.method == "substitutes":
            raise InputError(
                "Substitutes need a masked model with its head, such as BERT, and a store of words, tokens or spans "
                "with no ablation. Choose another --method."
            )
        return None

    are_clustered = any(_method(space, flags, with_substitutes=True) == "substitutes" for space in spaces)
    rows = study.rows[study.sample(_SUBSTITUTES_TO_CLUSTER if are_clustered else _SUBSTITUTES_TO_NAME)]
    log.info("Running the model for substitutes. --method linkage does without.")
    by_row = contexts_of(view, rows)
    contexts = [by_row[row] for row in rows.tolist()]
    return Substitutes.of(model, model.head, contexts, flags.threads)


def _masked_model(view: View, flags: SensesFlags) -> Model | None:
    """Load the store's model again. Return None if the store or the model cannot give substitutes."""
    manifest = view.contents.manifest
    if view.options.unit == "sentence" or view.options.interventions or manifest.backend == "transformers":
        return None
    model = reload_model(manifest, flags.model, "Finding them")
    return model if has_substitutes(model) else None


def _method(space: Space, flags: SensesFlags, *, with_substitutes: bool) -> str:
    """Return how a space is clustered.

    The head computes substitutes from the raw last layer, so by default they stand for that layer alone.
    """
    if flags.method != "auto":
        return flags.method
    has_last_layer = space.site == "layer" and space.view.model.depth in space.layers
    is_raw = not transform_or_none(flags.transform)
    return "substitutes" if with_substitutes and has_last_layer and is_raw else "linkage"


def _study_spaces(
    spaces: Sequence[Space],
    study: WordStudy | None,
    disambiguation: Disambiguation | None,
    occurrences: int,
    flags: SensesFlags,
) -> list[_Findings]:
    """Cluster and disambiguate in each space, with a core for each."""

    def study_space(space: Space) -> _Findings:
        tick = pool.ticker(f"layer {space.name}")
        induction = None
        if study:
            method = _method(space, flags, with_substitutes=study.substitutes is not None)
            induction = Induction(space, study, method, tick)
        accuracy = disambiguation.accuracy(space, tick) if disambiguation else None
        tick(1)
        return _Findings(space, induction, accuracy)

    heading = "Studying 1 occurrence" if occurrences == 1 else f"Studying {occurrences:,} occurrences"
    with workers(heading, len(spaces), flags) as pool:
        return pool.run([partial(study_space, space) for space in spaces])


def _describe_layers(view: View, findings: Sequence[_Findings]) -> tuple[LayerSenses, ...]:
    """Return each layer's result. The sentences that they quote are read in one pass over the store's records."""
    quoted_rows = [found.induction.quoted_rows for found in findings if found.induction]
    contexts = contexts_of(view, np.concatenate(quoted_rows)) if quoted_rows else {}

    def describe(found: _Findings) -> LayerSenses:
        if found.induction:
            return found.induction.describe(contexts, found.accuracy)
        return LayerSenses(
            layer=found.space.layer,
            site=found.space.site,
            accuracy=found.accuracy,
            senses=(),
            silhouette=None,
            outliers=(),
            adjusted_rand=None,
            groups=(),
            changes=(),
            nearest=(),
        )

    return tuple(describe(found) for found in findings)


def _warn_of_too_few_clusters(layers: Sequence[LayerSenses], wanted: int | None) -> None:
    if wanted and (names := [place_name(layer) for layer in layers if len(layer.senses) != wanted]):
        message = "In layer %s, the occurrences are too few, or too alike, for %d clusters. They form one."
        log.warning(message, ", ".join(names), wanted)


def _one_cluster_scores(gold: Groups) -> OneCluster:
    return OneCluster(*agreement(np.zeros_like(gold.numbers), gold.numbers))
