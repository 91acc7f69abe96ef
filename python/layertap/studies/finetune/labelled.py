"""The tasks whose labels are a column of the corpus: classifying records or pairs, and tagging words."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import msgspec
import numpy as np

from layertap.analysis.splits import MAX_CLASSES
from layertap_engine.config.choices import find_name
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import blocks_of
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.spans import TAG, spans_from_tags
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.batch import inputs_of
from layertap_engine.tokenize.rows import fit_tokens, tokens_for_planning
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import Alignment
from layertap_engine.tokenize.windows import WindowMap, Windows
from layertap_kernels.arrays import Floats
from .results import Scores, TaskName
from .task import IGNORED, EncodedSplit, FinetuneTask, HeadName, ModelInput, Splits, warn_of_truncation

_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


@dataclass(frozen=True)
class _LabelledRecords:
    """The records of one split that have a label."""

    records: list[Record]
    labels: list[list[str | None]]
    """For each record, its one label, or a label for each word. None stands for a word that has none."""

    def all_labels(self) -> list[str]:
        return [label for labels in self.labels for label in labels if label]


def labelled_task(
    splits: Splits[list[Record]], target: str, tokenizer: Tokenizer, options: Options, kind: str = "auto"
) -> FinetuneTask:
    """Return the task that `kind` names. "auto" tags a target that has a value for each word, and classifies others."""
    # Tokenizing one record checks --max-length.
    tokens_for_planning(next(blocks_of(splits.train[:1], options.word_rule)), tokenizer, options)
    words_have_it = any(find_name(target, record.labels) for record in splits.train)
    records_have_it = any(find_name(target, record.columns) for record in splits.train)
    if kind == "classify" and words_have_it and not records_have_it:
        raise InputError(f"{target} has a value for each word. Give --task tag, or another --target.")
    if kind == "tag" and records_have_it and not words_have_it:
        raise InputError(f"{target} has a value for each record. Give --task classify, or another --target.")
    per_word = words_have_it and kind != "classify"

    def with_labels(records: list[Record], split_name: str) -> _LabelledRecords:
        return _keep_labelled(records, target, split_name, per_word=per_word)

    labelled = Splits(
        with_labels(splits.train, "train"),
        with_labels(splits.dev, "dev"),
        with_labels(splits.test, "test"),
        [with_labels(records, "test") for records in splits.test_files],
    )
    task_class = TaggingTask if per_word else ClassificationTask
    return task_class(labelled, target, tokenizer, options)


def _keep_labelled(records: list[Record], target: str, split_name: str, *, per_word: bool) -> _LabelledRecords:
    """Take the labels out of the records, and leave out the records that have none."""
    kept = _LabelledRecords([], [])
    for record in records:
        if per_word:
            values = record.labels.get(find_name(target, record.labels) or "", ())
        else:
            values = [record.columns.get(find_name(target, record.columns) or "")]
        labels = [_label_text(value, record, target) for value in values]
        if any(labels):
            kept.records.append(replace(record, columns={}, labels={}))
            kept.labels.append(labels)
    if not kept.records:
        columns = ", ".join(dict.fromkeys(name for record in records for name in (*record.labels, *record.columns)))
        raise InputError(
            f'No {split_name} record has a "{target}". Choose a --target from: {columns or "(no columns)"}.'
        )
    if unlabelled := len(records) - len(kept.records):
        log.warning("Leaving out %d %s records that have no %s.", unlabelled, split_name, target)
    return kept


def _label_text(value: object, record: Record, target: str) -> str | None:
    """Return the name of a value's class, or None for a missing value. The numbers 1 and 1.0 are one class."""
    is_nan = value != value
    if value is None or is_nan or value == "":
        return None
    if isinstance(value, list | dict | bytes):
        place = f"Item {record.number}" if record.source is None else f"{record.source}, line {record.line}"
        raise InputError(f"{place} has the {target} {value!r:.40}, and fine-tuning predicts classes. Check --target.")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value)


class _LabelledTask(ABC):
    """What classification and tagging share: the classes come from training, and the baseline is the commonest."""

    name: TaskName
    head: HeadName
    baseline: str | None = "the commonest label"

    def __init__(self, splits: Splits[_LabelledRecords], target: str, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._options = options
        train_counts = Counter(splits.train.all_labels())
        test_counts = Counter(splits.test.all_labels())
        self.classes = sorted(train_counts)
        are_numbers = all(_NUMBER.fullmatch(label) for label in self.classes)
        if are_numbers and any(float(label) % 1 for label in self.classes):
            raise InputError(f"{target} holds measurements, and fine-tuning predicts classes. Group its values.")
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise InputError(
                f"Training has {len(self.classes):,} values of {target}. Choose a --target with 2 to {MAX_CLASSES:,}."
            )
        if unseen := sorted(test_counts.keys() - train_counts.keys()):
            count = sum(test_counts[label] for label in unseen)
            log.warning("%d test labels do not occur in training, such as: %s.", count, ", ".join(unseen[:5]))
        self._class_numbers: dict[str | None, int] = {label: number for number, label in enumerate(self.classes)}
        self._commonest = max(self.classes, key=lambda label: train_counts[label])
        self.metric = self._choose_metric({*train_counts, *splits.dev.all_labels(), *test_counts})
        self.splits = splits.map(self._encode)

    def _choose_metric(self, labels: set[str]) -> str:
        """Return the score that chooses the best epoch, given the labels of all splits."""
        return "accuracy"

    def _baseline_scores(self, split: _LabelledRecords) -> Scores:
        return {"accuracy": float(np.mean([label == self._commonest for label in split.all_labels()]))}

    @abstractmethod
    def _encode(self, split: _LabelledRecords) -> EncodedSplit: ...


class ClassificationTask(_LabelledTask):
    """Predict one label for each record or pair. A record that is too long is truncated."""

    name: TaskName = "classification"
    head: HeadName = "SequenceClassification"

    def _encode(self, split: _LabelledRecords) -> EncodedSplit:
        gold = np.array([self._class_numbers.get(labels[0], IGNORED) for labels in split.labels])
        truncating = msgspec.structs.replace(self._options, long="truncate", causal=False)
        inputs: list[ModelInput] = []
        truncated = 0
        for block in blocks_of(split.records, self._options.word_rule):
            tokens, too_long = fit_tokens(block, self._tokenizer, truncating)
            truncated += too_long
            for start, stop in pairwise(tokens.offsets):
                inputs.append(ModelInput(tokens.ids[start:stop], tokens.types[start:stop], gold[len(inputs)]))
        warn_of_truncation(truncated, "records", self._options.max_length)

        def score(logits: Sequence[Floats]) -> Scores:
            return {"accuracy": float(np.mean(np.argmax(logits, 1) == gold))}

        return EncodedSplit(len(split.records), inputs, score, self._baseline_scores(split))


class TaggingTask(_LabelledTask):
    """Predict each word's label from its first token. A record that is too long runs in windows, as in `extract`."""

    name: TaskName = "tagging"
    head: HeadName = "TokenClassification"

    def _choose_metric(self, labels: set[str]) -> str:
        are_bio_tags = "O" in labels and all(label == "O" or TAG.fullmatch(label) for label in labels)
        return "f1" if are_bio_tags else "accuracy"

    def _encode(self, split: _LabelledRecords) -> EncodedSplit:
        gold = [label for labels in split.labels for label in labels]
        inputs, first_tokens = self._cut_into_windows(split.records)
        for first_token, label in zip(first_tokens, gold, strict=True):
            if first_token:
                window, position = first_token
                inputs[window].labels[position] = self._class_numbers.get(label, IGNORED)

        def predict(logits: Sequence[Floats], first_token: tuple[int, int] | None) -> str:
            if first_token is None:
                return self._commonest
            window, position = first_token
            return self.classes[int(logits[window][position].argmax())]

        def score(logits: Sequence[Floats]) -> Scores:
            predicted = [predict(logits, first_token) for first_token in first_tokens]
            correct = [prediction == label for prediction, label in zip(predicted, gold, strict=True) if label]
            scores = {}
            if self.metric == "f1":
                scores = span_scores(predicted, gold, [len(labels) for labels in split.labels])
            return scores | {"accuracy": float(np.mean(correct))}

        return EncodedSplit(len(split.records), inputs, score, self._baseline_scores(split))

    def _cut_into_windows(self, records: list[Record]) -> tuple[list[ModelInput], list[tuple[int, int] | None]]:
        """Return the windows, with no labels yet, and the window and position of each word's first token.

        A word that has no token gets None.
        """
        inputs: list[ModelInput] = []
        first_tokens: list[tuple[int, int] | None] = []
        for block in blocks_of(records, self._options.word_rule):
            tokens, _ = fit_tokens(block, self._tokenizer, self._options)
            windows = Windows.cut(tokens, self._options.max_length, earliest=self._options.causal)
            first_window = len(inputs)
            token_numbers, _, offsets = inputs_of(tokens, windows, np.arange(len(windows.lengths)))
            for window in np.split(token_numbers, offsets[1:-1]):
                inputs.append(ModelInput(tokens.ids[window], tokens.types[window], np.full(len(window), IGNORED)))

            words = Alignment.of(block, tokens)
            has_tokens = words.firsts < words.stops
            firsts = words.firsts[has_tokens]
            window_map = WindowMap.of(windows)
            located = zip(first_window + window_map.owner(firsts), window_map.position(firsts), strict=True)
            first_tokens += [next(located) if has_token else None for has_token in has_tokens]
        return inputs, first_tokens


def span_scores(predicted: Sequence[str | None], gold: Sequence[str | None], lengths: Sequence[int]) -> Scores:
    """Score BIO tags as conlleval does: a span is correct if its two ends and its label are.

    The tags of all records come end to end, and `lengths` has the number of words in each record.
    """

    def spans(tags: Sequence[str | None]) -> set[tuple[int, int, object]]:
        found: set[tuple[int, int, object]] = set()
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            words = [(0, number, number + 1) for number in range(start, stop)]  # segment, start and end
            for span in spans_from_tags(tags[start:stop], words):
                found.add((span.start, span.end, span.labels["label"]))
        return found

    predicted_spans, gold_spans = spans(predicted), spans(gold)
    correct = len(predicted_spans & gold_spans)
    return {
        "f1": 2 * correct / max(1, len(predicted_spans) + len(gold_spans)),
        "precision": correct / max(1, len(predicted_spans)),
        "recall": correct / max(1, len(gold_spans)),
    }
