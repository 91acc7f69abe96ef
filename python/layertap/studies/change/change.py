"""`layertap.change`: choose the periods and the words, sample their texts, and rank the words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from layertap.analysis.periods import Periods
from layertap.analysis.saving import Saver
from layertap.analysis.spaces import Space, raw_spaces, transformed
from layertap.analysis.usages import Sample, Sampling, sample_usages
from layertap.analysis.workers import Workers, workers
from layertap.flags.studies import MIN_TEXTS, MIN_TEXTS_IF_NAMED, ChangeFlags
from layertap.stores.store import view_of
from layertap.views.choices import transform_or_none
from layertap.views.selection import words_in_order
from layertap.views.view import View
from layertap.views.vocabulary import Vocabulary
from layertap_engine.config.choices import as_list
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError, counted, log
from .by_word import units_by_word
from .measure import WordMeter
from .results import LEVEL, Baseline, WordChange, WordChanges, listed
from .significance import false_discovery_rates

_MAX_PERIODS = 100
_MAX_TEXTS = 10_000
"""A word's test holds the products of every two of its texts, which take 400 MB for so many."""
_CONTROLS, _MIN_CONTROLS = 50, 20
"""The controls are the commonest words that --words does not name. They show how the corpus changes as a whole."""
_CONTROL_PERMUTATIONS = 199


@dataclass(frozen=True, eq=False)
class _Plan:
    """What is to be measured. Words are numbers in the vocabulary."""

    vocabulary: Vocabulary
    periods: Periods
    sample: Sample
    ranked: list[int]
    controls: list[int]
    skipped: tuple[str, ...]


@takes(ChangeFlags)
def change(flags: ChangeFlags) -> WordChanges:
    """Rank words by how much their meaning changes between periods, with a permutation test for each."""
    sampling = _sampling(flags)
    saver = Saver(flags)
    view = view_of(flags.store, flags.where)
    spaces = _spaces(view, flags)
    plan = _plan(view, sampling, flags)
    permutations = flags.permutations or min(max(50 * len(plan.ranked), 10_000), 100_000)

    spaces = transformed(spaces, flags.transform, flags.fit_on)
    words, baseline = _measure(spaces, plan, permutations, flags)
    _warn_of_doubts(words, baseline, permutations, flags)
    result = WordChanges(
        store=view.name,
        model=view.model.name,
        transform=transform_or_none(flags.transform),
        layers=tuple(space.name for space in spaces),
        by=flags.by,
        group_by=flags.group_by,
        periods=tuple(plan.periods.names),
        min_count=sampling.min_texts,
        permutations=permutations,
        shift_removed=flags.remove_shift,
        baseline=baseline,
        words=tuple(sorted(words, key=lambda word: (-word.score, word.word))),
        skipped=plan.skipped,
        top=flags.top,
    )
    return saver.save(result)


def _sampling(flags: ChangeFlags) -> Sampling:
    """A whole vocabulary needs more texts than chosen words do, or rare words would lead the ranking by chance."""
    min_texts = flags.min_count or (MIN_TEXTS if flags.words is None else MIN_TEXTS_IF_NAMED)
    if flags.sample and flags.sample < min_texts:
        raise InputError(
            f"--sample {flags.sample} is less than --min-count {min_texts}. Raise one, or lower the other."
        )
    return Sampling(min_texts, flags.seed, flags.sample, flags.group_by)


def _spaces(view: View, flags: ChangeFlags) -> list[Space]:
    view.require_vectors()
    if view.options.unit in ("sentence", "turn"):
        raise InputError(
            f"{view.name} has a row for each {view.options.unit}, and change compares words. "
            f"Make a store of them with: {view.command(unit='word')}"
        )
    if flags.layers is None:
        return raw_spaces(view, flags.but(layers="all" if flags.combine else view.options.layers[-1]))
    return raw_spaces(view, flags)


def _periods(view: View, flags: ChangeFlags) -> Periods:
    if flags.bin and flags.cuts is not None:
        raise InputError("--bin and --cuts both make the periods. Give one of them.")
    periods = Periods.of(view, flags.by).without_missing()
    if flags.bin:
        periods = periods.binned(flags.bin)
    elif flags.cuts is not None:
        periods = periods.cut([cut.strip() for item in as_list(flags.cuts) for cut in str(item).split(",")])
    if len(periods.names) == 1:
        remedy = "--bin" if flags.bin else "--by" if flags.cuts is None else "--cuts"
        raise InputError(
            f'Every {flags.by} of {view.name} is in one period, "{periods.names[0]:.40}", and a change needs two. '
            f"Check {remedy} and --where."
        )
    if len(periods.names) > _MAX_PERIODS:
        raise InputError(
            f"{flags.by} gives {len(periods.names):,} periods, and the most is {_MAX_PERIODS}. "
            "Merge years or dates with --bin or --cuts, or choose another --by."
        )
    return periods


def _plan(view: View, sampling: Sampling, flags: ChangeFlags) -> _Plan:
    """Sample the texts of the words to rank and of the controls, and leave out the words that are too rare."""
    asked = words_in_order(flags.words)
    periods = _periods(view, flags)
    vocabulary = Vocabulary(view, flags.match)
    named = sorted({vocabulary.number(word) for word in asked} - {-1})
    if asked and not named:
        vocabulary.require(asked[0], "--words")
    common = np.arange(vocabulary.seen(2 * sampling.min_texts))
    candidates = named or common.tolist()
    controls = np.setdiff1d(common, named)[:_CONTROLS].tolist()

    sample = sample_usages(vocabulary, np.array(sorted({*candidates, *controls}), np.int64), periods, sampling)
    ranked = [word for word in candidates if word in sample.usages]
    skipped = tuple(word for word in asked if vocabulary.number(word) not in sample.usages)
    _report_omissions(sample, flags.by)
    _require_words(ranked, skipped, sampling)
    if (most := max(len(usages.text_periods) for usages in sample.usages.values())) > _MAX_TEXTS:
        raise InputError(
            f"A word would be tested on {most:,} texts, and the most is {_MAX_TEXTS:,}. "
            f"Give a --sample of at most {_MAX_TEXTS // len(periods.names):,}."
        )
    return _Plan(vocabulary, periods, sample, ranked, [word for word in controls if word in sample.usages], skipped)


def _report_omissions(sample: Sample, by: str) -> None:
    if sample.undated:
        log.warning("Leaving out %s with no %s.", counted(sample.undated, "row"), by)
    if sample.copies:
        log.info("Leaving out %s whose text another has too.", counted(sample.copies, "record"))


def _require_words(ranked: Sequence[int], skipped: Sequence[str], sampling: Sampling) -> None:
    """Warn of the named words that are too rare, and raise an error if no word is left."""
    texts = f"values of {sampling.group_by}" if sampling.group_by else "different texts"
    need = f"must occur in {sampling.min_texts} {texts} in each of two periods"
    if not ranked:
        raise InputError(
            f"A word {need}, and none {f'of {listed(skipped)} ' if skipped else ''}does. Lower --min-count, or make "
            "longer periods with --bin or --cuts. If a record is a whole book, extract its paragraphs instead."
        )
    if skipped:
        log.warning("Leaving out %s, since a word %s.", listed(skipped), need)


def _measure(
    spaces: Sequence[Space], plan: _Plan, permutations: int, flags: ChangeFlags
) -> tuple[list[WordChange], Baseline | None]:
    """Score the words in every space, and take all their measures in the last."""
    *lower, highest = spaces
    with workers(f"Measuring {counted(len(plan.ranked), 'word')}", len(spaces) * len(plan.ranked), flags) as pool:
        lower_scores = []
        for space in lower:
            with _meter(space, plan, pool, flags) as meter:
                lower_scores.append(pool.run([partial(meter.score, word) for word in plan.ranked]))
        with _meter(highest, plan, pool, flags) as meter:
            baseline = _baseline(meter, plan.controls, pool)
            words = pool.run([partial(meter.describe, word, permutations) for word in plan.ranked])
    rates = false_discovery_rates(np.array([word.p for word in words])).tolist()
    return [
        replace(word, q=q, by_layer=(*scores, word.score))
        for word, q, *scores in zip(words, rates, *lower_scores, strict=True)
    ], baseline


@contextmanager
def _meter(space: Space, plan: _Plan, pool: Workers, flags: ChangeFlags) -> Iterator[WordMeter]:
    """Read a space's vectors, in one pass, and yield what measures them."""
    shift_controls = _shift_controls(plan) if flags.remove_shift else []
    tick = pool.ticker(f"layer {space.name}")
    with units_by_word(space, {word: usages.rows for word, usages in plan.sample.usages.items()}, tick) as units_of:
        meter = WordMeter(plan.sample, plan.vocabulary.words, plan.periods.names, units_of, flags.seed, tick)
        yield meter.without_shift(shift_controls) if shift_controls else meter


def _shift_controls(plan: _Plan) -> list[int]:
    """Return the controls that are measured in every period in which any word is."""
    periods = {word: set(usages.text_periods.tolist()) for word, usages in plan.sample.usages.items()}
    in_use = set().union(*periods.values())
    controls = [word for word in plan.controls if periods[word] == in_use]
    if len(controls) < _MIN_CONTROLS:
        raise InputError(
            f"--remove-shift needs {_MIN_CONTROLS} words outside --words that reach --min-count in every period, and "
            f"{plan.vocabulary.view.name} has {len(controls)}. Extract more words, or make longer periods."
        )
    return controls


def _baseline(meter: WordMeter, controls: Sequence[int], pool: Workers) -> Baseline | None:
    if len(controls) < _MIN_CONTROLS:
        return None
    scores, p = np.array(pool.run([partial(meter.score_and_p, word, _CONTROL_PERMUTATIONS) for word in controls])).T
    return Baseline(len(controls), float(np.median(scores)), int(np.count_nonzero(p <= LEVEL)))


def _warn_of_doubts(
    words: Sequence[WordChange], baseline: Baseline | None, permutations: int, flags: ChangeFlags
) -> None:
    if baseline and baseline.is_shifted:
        remedies = [] if flags.group_by else ["give --group-by if records share a document or an author"]
        remedies += [] if flags.remove_shift else ["try --remove-shift"]
        log.warning(
            "%d of %d common words differ between the periods, so the corpus may differ as a whole. %s.",
            baseline.significant,
            baseline.words,
            ", or ".join(["Compare each score with theirs", *remedies]),
        )
    if stuck := [word.word for word in words if word.p == 1 / (permutations + 1) and word.q > LEVEL]:
        log.warning(
            "No permutation reached the score of %s, but %s cannot show that among %s. Give --permutations %d.",
            listed(stuck),
            counted(permutations, "permutation"),
            counted(len(words), "word"),
            50 * len(words),
        )
