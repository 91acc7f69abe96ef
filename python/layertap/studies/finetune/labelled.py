"""The tasks whose labels are a column of the corpus: classifying records or pairs, and tagging words."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise, repeat

import msgspec
import numpy as np

from layertap.analysis.splits import MAX_CLASSES, SPLITS
from layertap_engine.config.names import find_name
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import blocks_of
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.spans import TAG
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.align import Alignment
from layertap_engine.tokenize.batch import inputs_of
from layertap_engine.tokenize.rows import fit_tokens, tokens_for_planning
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.windows import Stretches, Windows
from layertap_kernels.arrays import Floats
from .results import Scores, TaskName
from .scores import span_scores
from .task import IGNORED, Encoded, Head, Task, Window, warn_of_truncation

Labels = list[str | None]

_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


def labelled_task(
    splits: Sequence[list[Record]], target: str, tokenizer: Tokenizer, options: Options, asked: str = "auto"
) -> Task:
    """Tagging if the target has a value for each word, and otherwise classification."""
    tokens_for_planning(next(blocks_of(splits[0][:1], options.word_rule)), tokenizer, options)  # checks --max-length
    of_words = any(find_name(target, record.labels) for record in splits[0])
    of_records = any(find_name(target, record.columns) for record in splits[0])
    if (asked == "classify" and of_words and not of_records) or (asked == "tag" and of_records and not of_words):
        unit, fitting = ("word", "tag") if of_words else ("record", "classify")
        raise InputError(f"{target} has a value for each {unit}. Give --task {fitting}, or another --target.")
    kept, of_words = [], of_words and asked != "classify"
    for name, records in zip(chain(SPLITS, repeat("test")), splits, strict=False):
        labels = [_labels(record, target, of_words=of_words) for record in records]
        kept.append([(record, tags) for record, tags in zip(records, labels, strict=True) if any(tags)])
        if not kept[-1]:
            known = ", ".join(dict.fromkeys(column for one in records for column in (*one.labels, *one.columns)))
            raise InputError(f'No {name} record has a "{target}". Choose a --target from: {known or "(no columns)"}.')
        if blank := len(records) - len(kept[-1]):
            log.warning("Leaving out %d %s records that have no %s.", blank, name, target)
    return (Tagging if of_words else Classification)(kept, target, tokenizer, options)


class _Labelled(ABC):
    name: TaskName
    head: Head
    baseline: str | None = "the commonest label"

    def __init__(
        self, splits: Sequence[list[tuple[Record, Labels]]], target: str, tokenizer: Tokenizer, options: Options
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        trained, _, tested = (Counter(label for _, tags in split for label in tags if label) for split in splits[:3])
        self.classes = sorted(trained)
        if all(_NUMBER.fullmatch(label) for label in trained) and any(float(label) % 1 for label in trained):
            raise InputError(f"{target} holds measurements, and fine-tuning predicts classes. Group its values.")
        if not 2 <= len(trained) <= MAX_CLASSES:
            raise InputError(
                f"Training has {len(trained):,} values of {target}. Choose a --target with 2 to {MAX_CLASSES:,}."
            )
        if unseen := sorted(tested.keys() - trained.keys()):
            count = sum(tested[label] for label in unseen)
            log.warning("%d test labels do not occur in training, such as: %s.", count, ", ".join(unseen[:5]))
        self._numbers: dict[str | None, int] = {label: number for number, label in enumerate(self.classes)}
        self._commonest = max(self.classes, key=trained.__getitem__)
        self.metric = self._choose_metric({label for split in splits for _, tags in split for label in tags if label})
        self.splits = [
            self._encode([_bare(record) for record, _ in split], [labels for _, labels in split]) for split in splits
        ]

    def _choose_metric(self, labels: set[str]) -> str:
        """Given those of all splits."""
        return "accuracy"

    def _majority(self, labels: list[Labels]) -> Scores:
        return {"accuracy": float(np.mean([label == self._commonest for tags in labels for label in tags if label]))}

    @abstractmethod
    def _encode(self, records: list[Record], labels: list[Labels]) -> Encoded: ...


class Classification(_Labelled):
    """A record that is too long is truncated."""

    name: TaskName = "classification"
    head: Head = "SequenceClassification"

    def _encode(self, records: list[Record], labels: list[Labels]) -> Encoded:
        truth, cut = np.array([self._numbers.get(tags[0], IGNORED) for tags in labels]), 0
        windows: list[Window] = []
        for block in blocks_of(records, self._options.word_rule):
            tokens, long = fit_tokens(
                block, self._tokenizer, msgspec.structs.replace(self._options, long="truncate", causal=False)
            )
            cut += long
            for start, stop in pairwise(tokens.offsets):
                windows.append(Window(tokens.ids[start:stop], tokens.types[start:stop], truth[len(windows)]))
        warn_of_truncation(cut, "records", self._options.max_length)
        return Encoded(
            len(records),
            windows,
            lambda logits: {"accuracy": float(np.mean(np.argmax(logits, 1) == truth))},
            self._majority(labels),
        )


class Tagging(_Labelled):
    """A word's first token carries its tag. A record that is too long runs in windows, as it does in `extract`."""

    name: TaskName = "tagging"
    head: Head = "TokenClassification"

    def _choose_metric(self, labels: set[str]) -> str:
        of_spans = "O" in labels and all(label == "O" or TAG.fullmatch(label) for label in labels)
        return "f1" if of_spans else "accuracy"

    def _encode(self, records: list[Record], labels: list[Labels]) -> Encoded:
        truth = [label for tags in labels for label in tags]
        windows: list[Window] = []
        places: list[tuple[int, int] | None] = []  # each word's window and position, if it has a token
        for block in blocks_of(records, self._options.word_rule):
            tokens, _ = fit_tokens(block, self._tokenizer, self._options)
            words, first = Alignment.of(block, tokens), len(windows)
            cut = Windows.cut(tokens, self._options.max_length, earliest=self._options.causal)
            sources, _, offsets = inputs_of(tokens, cut, np.arange(len(cut.lengths)))
            for chosen in np.split(sources, offsets[1:-1]):
                windows.append(Window(tokens.ids[chosen], tokens.types[chosen], np.full(len(chosen), IGNORED)))
            filled, stretches = words.firsts < words.stops, Stretches.of(cut)
            located = zip(
                first + stretches.owner(words.firsts[filled]), stretches.position(words.firsts[filled]), strict=True
            )
            places += [next(located) if has_tokens else None for has_tokens in filled]
        for place, label in zip(places, truth, strict=True):
            if place:
                windows[place[0]].labels[place[1]] = self._numbers.get(label, IGNORED)

        def score(logits: Sequence[Floats]) -> Scores:
            predicted = [self.classes[logits[at[0]][at[1]].argmax()] if at else self._commonest for at in places]
            accuracy = float(np.mean([ours == label for ours, label in zip(predicted, truth, strict=True) if label]))
            of_spans = span_scores(predicted, truth, list(map(len, labels))) if self.metric == "f1" else {}
            return of_spans | {"accuracy": accuracy}

        return Encoded(len(records), windows, score, self._majority(labels))


def _labels(record: Record, target: str, *, of_words: bool) -> Labels:
    if of_words:
        values = record.labels.get(find_name(target, record.labels) or "", ())
    else:
        values = [record.columns.get(find_name(target, record.columns) or "")]
    return [_as_text(value, record, target) for value in values]


def _as_text(value: object, record: Record, target: str) -> str | None:
    if value is None or value != value or value == "":
        return None
    if isinstance(value, list | dict | bytes):
        place = f"Item {record.number}" if record.source is None else f"{record.source}, line {record.line}"
        raise InputError(f"{place} has the {target} {value!r:.40}, and fine-tuning predicts classes. Check --target.")
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0" * isinstance(value, float))


def _bare(record: Record) -> Record:
    return replace(record, columns={}, labels={})
