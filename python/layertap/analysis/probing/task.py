"""What a probe is to predict: decide between classes and measurements, and encode the labels and words as numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap.analysis.results import Sizes
from layertap.analysis.splits import MAX_CLASSES, SplitPlan, TrainDevTest
from layertap.features.features import class_numbers
from layertap.views.compatibility import record_texts
from layertap.views.view import View
from layertap_engine.config.choices import find_name
from layertap_engine.corpus.cells import (
    changed_as_float,
    may_be_a_numbering,
    names_a_code,
    names_a_quantity,
    numbers_in,
    trimmed_texts,
    words_of_name,
)
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.ragged import offsets_of
from .inputs import UNKNOWN_WORD, WordInputs
from .scores import entropy

Labels = NDArray[Any]
"""Either class ids or measurements."""

_FEW_VALUES = 20
"""A target with at most this many different whole numbers is always taken for classes."""
_TAKEN_FOR_CODES = "The numbers in %s are taken for the codes of classes. If they are not, give --task regress."


class ProbeTask:
    """The labels and the texts of all the examples. Index `labels` or `text_ids` by a split's `indices`."""

    labels: Labels

    def __init__(self, plan: SplitPlan, target: str) -> None:
        self.plan = plan
        self.target = target
        by_store = [_row_texts(split.view.whole).take(split.examples.rows.ravel()) for split in plan.given]
        texts, text_ids = class_numbers(pa.chunked_array([chunk for column in by_store for chunk in column.chunks]))
        self.texts = texts
        """The distinct texts of the examples' rows."""
        self.text_ids: Ints = text_ids.reshape(-1, plan.given[0].examples.rows.shape[1])
        """(examples, sides): indices in `texts`."""
        self._check_for_missing_text()

    @property
    def sizes(self) -> Sizes:
        return self.plan.sizes

    @cached_property
    def words_of_texts(self) -> tuple[list[str], Ints, Ints]:
        """A vocabulary, word ids and offsets. Text t has the words word_ids[offsets[t] : offsets[t + 1]]."""
        texts = self.texts.to_pylist()
        options = self.plan.given[0].view.options
        if options.unit in ("word", "token"):
            return texts, np.arange(len(texts)), np.arange(len(texts) + 1)
        vocabulary: dict[str, int] = {}
        bags = [
            [vocabulary.setdefault(text[start:end], len(vocabulary)) for start, end in spans]
            for text, spans in (locate_words(text, options.word_rule) for text in texts)
        ]
        word_ids = np.array([word for bag in bags for word in bag], np.int64)
        return list(vocabulary), word_ids, offsets_of([len(bag) for bag in bags])

    def word_inputs(self, splits: TrainDevTest) -> list[WordInputs]:
        """Return each split's inputs for the identity control. Only the training split's words get their own ids."""
        vocabulary, word_ids, offsets = self.words_of_texts
        text_counts = np.bincount(self.text_ids[splits.train.indices].ravel(), minlength=len(self.texts))
        word_counts = np.bincount(word_ids, np.repeat(text_counts, np.diff(offsets)), len(vocabulary))
        is_seen = word_counts > 0
        new_ids = np.where(is_seen, np.cumsum(is_seen), UNKNOWN_WORD)
        is_rare = np.append(False, word_counts[is_seen] == 1)
        return [WordInputs(self.text_ids[split.indices], new_ids[word_ids], offsets, is_rare) for split in splits]

    def control_labels(self, seed: int) -> Labels:
        """Make Hewitt and Liang's control task: give each word type one label, drawn from the training labels."""
        train_labels = self.labels[self.plan.first_round.train.indices]
        label_of_text = np.random.default_rng(seed).choice(train_labels, len(self.texts))
        return np.asarray(label_of_text[self.text_ids[:, 0]])

    def _check_for_missing_text(self) -> None:
        examples = len(self.text_ids)
        blanks = np.count_nonzero(self.text_ids[:, 0] == pc.index(self.texts, "_").as_py())
        if blanks > examples / 2:
            raise InputError(
                f"{blanks:,} of {examples:,} examples have the form _, as in a treebank that comes without its "
                "text. Merge the text in, and extract again."
            )
        if blanks > examples / 100:
            log.warning(
                "%d of %d examples have the form _, which a treebank writes for a word that it does not spell out. "
                "They are probed as that one word.",
                blanks,
                examples,
            )

    def _require_two_labels(self, first_label: object) -> None:
        if len(np.unique(self.labels[self.plan.given[0].indices])) < 2:
            raise InputError(
                f'Every training example has the {self.target} "{first_label}", so there is nothing to learn. '
                "Check --target, --where and --exclude."
            )


class ClassificationProbeTask(ProbeTask):
    """A task whose labels are indices in `classes`."""

    def __init__(self, plan: SplitPlan, target: str) -> None:
        super().__init__(plan, target)
        # Two stores may give the same labels different types, so they are compared as text.
        as_text = pa.chunked_array([labels.cast(pa.large_string()) for labels in _labels_by_store(plan)])
        self.classes, self.labels = class_numbers(as_text)
        self._require_two_labels(self.classes[self.labels[0]])
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{target} has {len(self.classes):,} different values, and a probe takes {MAX_CLASSES:,}. "
                "Choose another --target, group its values, or give --task regress."
            )
        self.pooled_entropy = entropy(self.labels)
        self.test_entropy = entropy(self.labels[plan.test_indices])

        is_majority, unseen = [], []
        for fold in plan.folds:
            train_labels = self.labels[np.concatenate([splits.train.indices for splits in fold])]
            test_labels = self.labels[fold[0].test.indices]
            is_majority.append(test_labels == np.bincount(train_labels).argmax())
            unseen.append(test_labels[~np.isin(test_labels, train_labels)])
        self.majority_accuracy = float(np.concatenate(is_majority).mean())
        """The accuracy of always giving the commonest training label."""
        self.unseen = np.concatenate(unseen)
        """The labels of those test examples whose label the training split lacks."""
        if len(self.unseen):
            names = ", ".join(self.classes.take(np.unique(self.unseen)[:5]).to_pylist())
            log.warning("%d test examples have a label that training lacks, such as: %s.", len(self.unseen), names)


class RegressionProbeTask(ProbeTask):
    """A task whose labels are finite numbers. With `many` targets, they are the columns of a matrix."""

    def __init__(
        self, plan: SplitPlan, target: str, many: Labels | None = None, covariates: Doubles | None = None
    ) -> None:
        """`many` and `covariates` have a row for each example."""
        super().__init__(plan, target)
        covariates = np.empty((len(self.text_ids), 0)) if covariates is None else covariates
        varying = covariates[:, np.ptp(covariates, axis=0) > 0]
        standardised = (varying - varying.mean(axis=0)) / varying.std(axis=0)
        self.covariates: Floats = np.column_stack([np.ones(len(varying)), standardised]).astype(np.float32)
        """A column of ones, and then the covariates. They are not penalised, so their scale changes no prediction."""
        if many is not None:
            self.labels = many
            return
        self.labels = numbers_in(_labels_by_store(plan))
        for split, labels in zip(plan.given, _labels_by_store(plan), strict=True):
            is_finite = np.isfinite(self.labels[split.indices])
            if not is_finite.all():
                value = labels[int(is_finite.argmin())].as_py()
                raise InputError(
                    f"In {split.view.name}, {target} holds {value!r:.40}, which is not plainly a finite number. "
                    "Write it without thousands separators, leave it out with --exclude, or give --task classify."
                )
        self._require_two_labels(self.labels[0])

    @property
    def sizes(self) -> Sizes:
        """The dev examples count as training where ridge is fitted on all that is `untested`."""
        sizes = self.plan.sizes
        return Sizes(sizes.train + sizes.dev, 0, sizes.test) if self.plan.untested(self.plan.folds[0]) else sizes


def make_task(plan: SplitPlan, target: str, task_flag: str, covariates: Doubles | None = None) -> ProbeTask:
    """Return the kind of task that `--task` names or, for `auto`, the kind that suits the labels."""
    if task_flag == "regress":
        return RegressionProbeTask(plan, target, covariates=covariates)
    view = plan.given[0].view
    columns = [*view.row_columns, *view.record_columns]
    if task_flag == "auto" and are_measurements(_labels_by_store(plan), target, columns):
        log.info("%s holds measurements, so this is a regression. For classes, give --task classify.", target)
        return RegressionProbeTask(plan, target, covariates=covariates)
    return ClassificationProbeTask(plan, target)


def are_measurements(labels: Sequence[pa.Array], target: str, columns: Sequence[str]) -> bool:
    """Decide whether a target's values are measurements or classes. `columns` are all the store's column names.

    Numbers count as such even if a file has them as text, or among a few other values such as NA. Fractions, and many
    different whole numbers, are measurements unless they look like codes. If they could be either, this raises.
    """
    values = numbers_in(labels)
    is_number = np.isfinite(values)
    if is_number.mean() <= 0.5:
        return False
    distinct = np.unique(values[is_number])

    if np.any(distinct % 1):
        # Text such as 1.1, 1.10 and 2.1 may be the numbering of word senses.
        texts = pc.replace_substring(trimmed_texts(labels).filter(is_number), ",", ".")
        are_codes = (names_a_code(target) and may_be_a_numbering(texts, target)) or changed_as_float(texts, target)
        if are_codes and labels[0].type == pa.string():
            log.info(_TAKEN_FOR_CODES, target)
            return False
        return True

    if len(distinct) <= _FEW_VALUES:
        return False
    has_leading_zeros = pc.any(pc.match_substring_regex(trimmed_texts(labels), r"^0\d")).as_py()
    if has_leading_zeros or names_a_code(target) or find_name(f"{target}_name", columns):
        log.info(_TAKEN_FOR_CODES, target)
        return False
    looks_like_class_ids = distinct[0] in (0, 1) and len(distinct) >= 0.8 * distinct[-1]
    if words_of_name(target)[-1] in ("label", "labels"):
        if looks_like_class_ids:
            return False
    elif names_a_quantity(target) or not looks_like_class_ids:
        return True
    raise InputError(
        f"{target} holds {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}, which could be "
        "measurements or the numbers of classes. Say which, with --task regress or --task classify."
    )


def _row_texts(view: View) -> pa.ChunkedArray:
    """Return each row's text. If a row stands for a pair of sentences, its text has both."""
    if view.options.unit == "sentence":
        return record_texts(view, view.places[0])
    return view.table(["text"])["text"].cast(pa.large_string())


def _labels_by_store(plan: SplitPlan) -> list[pa.Array]:
    return [split.examples.labels for split in plan.given]
