"""What a probe is to predict: the labels and the words of its examples, as numbers."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap.analysis.folds import Design, Round
from layertap.analysis.splits import MAX_CLASSES
from layertap.features.features import class_numbers
from layertap.views.compatibility import record_texts
from layertap.views.view import View
from layertap_engine.corpus.numerals import numbers_in
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of
from .bits import entropy
from .inputs import UNKNOWN, Words
from .measurements import are_measurements

Labels = NDArray[Any]
"""Classes by their numbers, or measurements."""


class Task:
    labels: Labels
    """Of all the examples. A split's are at its `places`, here and in `text_numbers`."""

    def __init__(self, design: Design, target: str) -> None:
        self.design, self.target = design, target
        texts = [_row_texts(split.view.whole).take(split.examples.rows.ravel()) for split in design.given]
        self.texts, numbers = class_numbers(pa.chunked_array([chunk for column in texts for chunk in column.chunks]))
        self.text_numbers: Ints = numbers.reshape(-1, design.given[0].examples.rows.shape[1])
        """(examples, sides): places in `texts`."""
        firsts = self.text_numbers[:, 0]
        if (blanks := np.count_nonzero(firsts == pc.index(self.texts, "_").as_py())) > len(firsts) / 2:
            raise InputError(
                f"{blanks:,} of {len(firsts):,} examples have the form _, as in a treebank that comes without its "
                "text. Merge the text in, and extract again."
            )
        if blanks > len(firsts) / 100:
            log.warning(
                "%d of %d examples have the form _, which a treebank writes for a word that it does not spell out. "
                "They are probed as that one word.",
                *(blanks, len(firsts)),
            )

    @cached_property
    def bags(self) -> tuple[list[str], Ints, Ints]:
        """A vocabulary, and the words of all `texts` as places in it, with offsets."""
        texts, options = self.texts.to_pylist(), self.design.given[0].view.options
        if options.unit in ("word", "token"):
            return texts, np.arange(len(texts)), np.arange(len(texts) + 1)
        vocabulary: dict[str, int] = {}
        bags = [
            [vocabulary.setdefault(text[start:end], len(vocabulary)) for start, end in spans]
            for text, spans in (locate_words(text, options.word_rule) for text in texts)
        ]
        members = np.array([word for bag in bags for word in bag], np.int64)
        return list(vocabulary), members, offsets_of(list(map(len, bags)))

    def words(self, splits: Round) -> list[Words]:
        """The inputs of the identity control."""
        vocabulary, members, offsets = self.bags
        uses = np.bincount(self.text_numbers[splits[0].places].ravel(), minlength=len(self.texts))
        counts = np.bincount(members, np.repeat(uses, np.diff(offsets)), len(vocabulary))
        numbers = np.where(counts > 0, np.cumsum(counts > 0), UNKNOWN)
        rare = np.append(False, counts[counts > 0] == 1)
        return [Words(self.text_numbers[split.places], numbers[members], offsets, rare) for split in splits]

    def control_labels(self, seed: int) -> Labels:
        """Hewitt and Liang's control task: each word type has one label, drawn from the training distribution."""
        by_text = np.random.default_rng(seed).choice(self.labels[self.design.first[0].places], len(self.texts))
        return np.asarray(by_text[self.text_numbers[:, 0]])

    def _require_variety(self, first: object) -> None:
        if len(np.unique(self.labels[self.design.given[0].places])) < 2:
            raise InputError(
                f'Every training example has the {self.target} "{first}", so there is nothing to learn. '
                "Check --target, --where and --exclude."
            )


class ProbeTask(Task):
    """Classification."""

    def __init__(self, design: Design, target: str) -> None:
        super().__init__(design, target)
        # Stores may type the same labels differently.
        texts = pa.chunked_array([labels.cast(pa.large_string()) for labels in _labels(design)])
        self.classes, self.labels = class_numbers(texts)
        self._require_variety(self.classes[self.labels[0]])
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{target} has {len(self.classes):,} different values, and a probe takes {MAX_CLASSES:,}. "
                "Choose another --target, group its values, or give --task regress."
            )
        self.h_t, self.h_t_test = entropy(self.labels), entropy(self.labels[design.tested])
        right, unseen = [], []
        for rounds, test in zip(design.folds, design.tests, strict=True):
            known, tested = self.labels[np.concatenate([own[0].places for own in rounds])], self.labels[test.places]
            right.append(tested == np.bincount(known).argmax())
            unseen.append(tested[~np.isin(tested, known)])
        self.majority, self.unseen = float(np.concatenate(right).mean()), np.concatenate(unseen)
        """`unseen` has the labels of the tested examples whose label training lacks."""
        if len(self.unseen):
            names = ", ".join(self.classes.take(np.unique(self.unseen)[:5]).to_pylist())
            log.warning("%d test examples have a label that training lacks, such as: %s.", len(self.unseen), names)


class RegressionTask(Task):
    def __init__(self, design: Design, target: str) -> None:
        super().__init__(design, target)
        self.labels = numbers_in(_labels(design))
        for split, labels in zip(design.given, _labels(design), strict=True):
            if not (is_finite := np.isfinite(self.labels[split.places])).all():
                stray = labels[int(is_finite.argmin())].as_py()
                raise InputError(
                    f"In {split.view.name}, {target} holds {stray!r:.40}, which is not plainly a finite number. "
                    "Write it without thousands separators, leave it out with --exclude, or give --task classify."
                )
        self._require_variety(self.labels[0])


def task_for(design: Design, target: str, asked: str) -> ProbeTask | RegressionTask:
    view = design.given[0].view
    if asked == "auto" and are_measurements(_labels(design), target, [*view.row_columns, *view.record_columns]):
        log.info("%s holds measurements, so this is a regression. For classes, give --task classify.", target)
        asked = "regress"
    return (RegressionTask if asked == "regress" else ProbeTask)(design, target)


def _row_texts(view: View) -> pa.ChunkedArray:
    """A sentence row of a pair stands for both its texts."""
    if view.options.unit == "sentence":
        return record_texts(view, view.places[0])
    return view.table(["text"])["text"].cast(pa.large_string())


def _labels(design: Design) -> list[pa.Array]:
    return [split.examples.labels for split in design.given]
