"""What a probe is to predict: the labels and the words of each split's examples, as numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap.analysis.results import Sizes
from layertap.analysis.splits import MAX_CLASSES, Split
from layertap.features.features import class_numbers
from layertap.views.compatibility import record_texts
from layertap.views.view import View
from layertap_engine.corpus.side_table import may_be_thousands
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Doubles, Ints
from layertap_kernels.ragged import offsets_of
from .bits import entropy
from .inputs import UNKNOWN, Words

Labels = NDArray[Any]
"""Classes by their numbers, or measurements."""
_MANY_NUMBERS = 20
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class Task:
    labels: list[Labels]
    """For each split."""

    def __init__(self, splits: Sequence[Split], target: str) -> None:
        self.splits, self.target, self.sizes = splits, target, Sizes(*(len(split.examples) for split in splits))
        self._cuts = np.cumsum([len(split.examples) for split in splits])[:-1]
        columns = {split.origin: _row_texts(split.view.whole) for split in splits}
        texts = [columns[split.origin].take(split.examples.rows.ravel()) for split in splits]
        self.texts, numbers = class_numbers(pa.chunked_array([chunk for column in texts for chunk in column.chunks]))
        self.text_numbers: list[Ints] = np.split(numbers.reshape(-1, splits[0].examples.rows.shape[1]), self._cuts)
        """For each split, (examples, sides): places in `texts`."""
        firsts = np.concatenate(self.text_numbers)[:, 0]
        if (blanks := np.count_nonzero(firsts == pc.index(self.texts, "_").as_py())) > len(firsts) / 100:
            log.warning(
                "%d of %d examples have the form _, which a treebank writes for a word that it does not spell out. "
                "They are probed as that one word.",
                *(blanks, len(firsts)),
            )

    @cached_property
    def bags(self) -> tuple[list[str], Ints, Ints]:
        """A vocabulary, and the words of all `texts` as places in it, with offsets."""
        texts, options = self.texts.to_pylist(), self.splits[0].view.options
        if options.unit in ("word", "token"):
            return texts, np.arange(len(texts)), np.arange(len(texts) + 1)
        vocabulary: dict[str, int] = {}
        bags = [
            [vocabulary.setdefault(text[start:end], len(vocabulary)) for start, end in spans]
            for text, spans in (locate_words(text, options.word_rule) for text in texts)
        ]
        members = np.array([word for bag in bags for word in bag], np.int64)
        return list(vocabulary), members, offsets_of(list(map(len, bags)))

    def words(self) -> list[Words]:
        """The inputs of the identity control."""
        vocabulary, members, offsets = self.bags
        uses = np.bincount(self.text_numbers[0].ravel(), minlength=len(self.texts))
        counts = np.bincount(members, np.repeat(uses, np.diff(offsets)), len(vocabulary))
        numbers = np.where(counts > 0, np.cumsum(counts > 0), UNKNOWN)
        rare = np.append(False, counts[counts > 0] == 1)
        return [Words(texts, numbers[members], offsets, rare) for texts in self.text_numbers]

    def control_labels(self, seed: int) -> list[Labels]:
        """Hewitt and Liang's control task: each word type has one label, drawn from the training distribution."""
        by_text = np.random.default_rng(seed).choice(self.labels[0], len(self.texts))
        return [by_text[texts[:, 0]] for texts in self.text_numbers]

    def _require_variety(self, first: object) -> None:
        if len(np.unique(self.labels[0])) < 2:
            raise InputError(
                f'Every training example has the {self.target} "{first}", so there is nothing to learn. '
                "Check --target, --where and --exclude."
            )


class ProbeTask(Task):
    """Classification."""

    def __init__(self, splits: Sequence[Split], target: str) -> None:
        super().__init__(splits, target)
        # Stores may type the same labels differently.
        self.classes, labels = class_numbers(pa.chunked_array([_labels(one).cast(pa.large_string()) for one in splits]))
        self.labels = np.split(labels, self._cuts)
        self._require_variety(self.classes[self.labels[0][0]])
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{target} has {len(self.classes):,} different values, and a probe takes {MAX_CLASSES:,}. "
                "Choose another --target, group its values, or give --task regress."
            )
        self.h_t, self.h_t_test = entropy(labels), entropy(self.labels[2])
        self.majority = float(np.mean(self.labels[2] == np.bincount(self.labels[0]).argmax()))
        if len(unseen := self.unseen):
            names = ", ".join(self.classes.take(np.unique(unseen)[:5]).to_pylist())
            log.warning("%d test examples have a label that training lacks, such as: %s.", len(unseen), names)

    @property
    def unseen(self) -> Ints:
        """The labels of the test examples whose label training lacks."""
        return self.labels[2][~np.isin(self.labels[2], self.labels[0])]


class RegressionTask(Task):
    def __init__(self, splits: Sequence[Split], target: str) -> None:
        super().__init__(splits, target)
        self.labels = np.split(_numbers(splits), self._cuts)
        for split, values in zip(splits, self.labels, strict=True):
            if not np.isfinite(values).all():
                stray = _labels(split)[int(np.isfinite(values).argmin())].as_py()
                raise InputError(
                    f"In {split.view.name}, {target} holds {stray!r:.40}, which is not plainly a finite number. "
                    "Write it without thousands separators, leave it out with --exclude, or give --task classify."
                )
        self._require_variety(self.labels[0][0])


def task_for(splits: Sequence[Split], target: str, asked: str) -> ProbeTask | RegressionTask:
    """Numbers are measurements if some are not whole, even if a file has them as text, or beside a few such as NA."""
    if asked == "auto":
        values = _numbers(splits)
        distinct = np.unique(values[np.isfinite(values)] if np.isfinite(values).mean() > 0.5 else [])
        asked = "regress" if np.any(distinct % 1) else "classify"
        if asked == "regress":
            log.info("%s holds measurements, so this is a regression. For classes, give --task classify.", target)
        elif len(distinct) > _MANY_NUMBERS:
            log.warning("The %d whole numbers in %s are taken for classes. See --task regress.", len(distinct), target)
    return (RegressionTask if asked == "regress" else ProbeTask)(splits, target)


def _row_texts(view: View) -> pa.ChunkedArray:
    """A sentence row of a pair stands for both its texts."""
    if view.options.unit == "sentence":
        return record_texts(view, view.places[0])
    return view.table(["text"])["text"].cast(pa.large_string())


def _labels(split: Split) -> pa.Array:
    return split.examples.labels


def _numbers(splits: Sequence[Split]) -> Doubles:
    """NaN for what is none. A decimal comma counts, unless all the commas may lie between thousands."""
    labels = list(map(_labels, splits))
    if all(pa.types.is_floating(one.type) or pa.types.is_integer(one.type) for one in labels):
        return np.concatenate([np.asarray(one, np.float64) for one in labels])
    coded = pc.utf8_trim_whitespace(
        pa.concat_arrays([one.cast(pa.large_string()) for one in labels])
    ).dictionary_encode()
    texts = pc.replace_substring(coded.dictionary, ",", ".")
    is_number = pc.match_substring_regex(texts, _NUMBER)
    if may_be_thousands(coded.dictionary.filter(is_number), ","):
        is_number = pc.match_substring_regex(coded.dictionary, _NUMBER)
    return np.asarray(np.asarray(pc.if_else(is_number, texts, "nan").cast(pa.float64()))[np.asarray(coded.indices)])
