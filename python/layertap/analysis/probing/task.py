"""A classification task: the labels and the words of each split's examples, as numbers."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.analysis.results import Sizes
from layertap.analysis.splits import MAX_CLASSES, Split
from layertap.features.features import class_numbers
from layertap.views.compatibility import record_texts
from layertap.views.view import View
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of
from .bits import entropy
from .inputs import UNKNOWN, Words


class ProbeTask:
    def __init__(self, splits: Sequence[Split], target: str) -> None:
        self.splits, self.target = splits, target
        cuts = np.cumsum([len(split.examples) for split in splits])[:-1]
        self.classes, labels = class_numbers(pa.chunked_array([_as_text(split, target) for split in splits]))
        self.labels: list[Ints] = np.split(labels, cuts)
        if len(np.unique(self.labels[0])) < 2:
            raise InputError(
                f'Every training example has the {target} "{self.classes[self.labels[0][0]]}", so there is nothing to '
                "learn. Check --target, --where and --exclude."
            )
        if len(self.classes) > MAX_CLASSES:
            raise InputError(
                f"{target} has {len(self.classes):,} different values, and a probe takes {MAX_CLASSES:,}. "
                "Choose another --target, or group its values."
            )
        columns = {split.origin: _row_texts(split.view.whole) for split in splits}
        texts = [columns[split.origin].take(split.examples.rows.ravel()) for split in splits]
        self.texts, numbers = class_numbers(pa.chunked_array([chunk for column in texts for chunk in column.chunks]))
        self.text_numbers: list[Ints] = np.split(numbers.reshape(len(labels), -1), cuts)
        """For each split, (examples, sides): places in `texts`."""
        self.h_t, self.sizes = entropy(labels), Sizes(*map(len, self.labels))
        self.majority = float(np.mean(self.labels[2] == np.bincount(self.labels[0]).argmax()))
        self._warn()

    @property
    def unseen(self) -> Ints:
        """The labels of the test examples whose label training lacks."""
        return self.labels[2][~np.isin(self.labels[2], self.labels[0])]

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

    def control_labels(self, seed: int) -> list[Ints]:
        """Hewitt and Liang's control task: each word type has one label, drawn from the training distribution."""
        by_text = np.random.default_rng(seed).choice(self.labels[0], len(self.texts))
        return [by_text[texts[:, 0]] for texts in self.text_numbers]

    def _warn(self) -> None:
        if len(unseen := self.unseen):
            names = self.classes.take(np.unique(unseen)[:5]).to_pylist()
            log.warning(
                "%d test examples have a label that training lacks, such as: %s.", len(unseen), ", ".join(names)
            )
        firsts = np.concatenate(self.text_numbers)[:, 0]
        if (blanks := np.count_nonzero(firsts == pc.index(self.texts, "_").as_py())) > len(firsts) / 100:
            log.warning(
                "%d of %d examples have the form _, which a treebank writes for a word that it does not spell out. "
                "They are probed as that one word.",
                blanks,
                len(firsts),
            )


def _row_texts(view: View) -> pa.ChunkedArray:
    """A sentence row of a pair stands for both its texts."""
    if view.options.unit == "sentence":
        return record_texts(view, view.places[0])
    return view.table(["text"])["text"].cast(pa.large_string())


def _as_text(split: Split, target: str) -> pa.Array:
    """Stores may type the same labels differently."""
    labels: pa.Array = split.examples.labels
    if pa.types.is_floating(labels.type) and np.any(np.asarray(labels) % 1):
        raise InputError(
            f"{target} holds measurements in {split.view.name}, and a probe predicts classes. "
            "Group its values, or regress on store.features() in Python."
        )
    return labels.cast(pa.large_string())
