"""Extractive summaries: select some of a document's sentences."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import FIRST
from layertap_kernels.arrays import Floats, Ints
from .examples import BadExample, Fields, Layout
from .results import Scores, TaskName
from .rouge import SUMMARIES, TEXTS, Rouge, references_in
from .task import IGNORED, Encoded, Head, Window, warn_of_truncation

_LABELS = "labels", "source_labels", "label"
_MOST_SELECTED = 3
"""Where the labels are derived from a summary."""
_SHAPE = (
    "Selecting needs sentences, as a list in source, sentences or text. Beside them go labels, with 0 or 1 for each, "
    "or a summary, or both."
)


@dataclass(frozen=True)
class Document:
    sentences: tuple[str, ...]
    labels: tuple[bool, ...] | None
    references: tuple[str, ...]


def documents_in(text: str | None, target: str | None) -> Layout[Document]:
    texts = [text] if text else TEXTS
    return Layout("document", texts, _SHAPE, partial(_document, texts, target))


def _document(texts: Sequence[str], target: str | None, fields: Fields) -> Document:
    """A `target` names the labels or the summary, whichever it holds."""
    sentences = tuple(fields.as_text(one, texts[0]).strip() if one else "" for one in _sentences(fields.get(*texts)))
    if not any(sentences):
        raise BadExample(f"has no sentence. {_SHAPE}")
    if target and not _marks(fields.get(target)):
        return Document(sentences, None, references_in(fields, [target]))
    if (given := fields.find(*[target] if target else _LABELS)) is None:
        return Document(sentences, None, references_in(fields, SUMMARIES))
    if len(marks := _marks(given)) != len(sentences):
        raise BadExample(f"has {len(sentences)} sentences, and the labels {given!r:.40}. Give 0 or 1 for each.")
    labels = tuple(fields.as_truth(mark, "labels") for mark in marks)
    if fields.find(*SUMMARIES) is None:
        return Document(sentences, labels, (" ".join(compress(sentences, labels)),))
    return Document(sentences, labels, references_in(fields, SUMMARIES))


def _marks(given: object) -> list[str]:
    """The zeros and ones of a list, or of a cell such as 0 1 0. Empty if it holds anything else."""
    items = re.findall(r"[^\s,;'\"\[\]()]+", str(given).lower())
    return items if all(re.fullmatch(r"[01](\.0)?|true|false", item) for item in items) else []


def _sentences(given: object) -> list[object]:
    if isinstance(given, list):
        return [one.strip() if isinstance(one, str) else one for one in given]
    import sentencex

    return [one for one in sentencex.segment("en", given) if one.strip()] if isinstance(given, str) else [given]


class Selecting:
    """Every token is tagged with its sentence's label, and a sentence scores the mean of its tokens.

    As many are selected as a training document usually has. Those past --max-length come last.
    """

    name: TaskName = "selection"
    head: Head = "TokenClassification"
    metric = "rouge1"

    def __init__(self, splits: Sequence[list[Document]], tokenizer: Tokenizer, max_length: int) -> None:
        self.classes, self._rouge = ["left", "selected"], Rouge([one.references[0] for one in splits[0]])
        self._tokenizer, self._max_length = tokenizer, max_length
        labels = [one.labels or self._oracle(one) for one in splits[0]]
        if not any(map(any, labels)):
            raise InputError("No training sentence is selected, or shares a word with its summary. Check --target.")
        self._count = int(np.median([sum(own) for own in labels if any(own)]))
        self.baseline: str | None = "the first sentence" if self._count == 1 else f"the first {self._count} sentences"
        self.splits = [self._encode(splits[0], labels), *(self._encode(split, None) for split in splits[1:])]

    def _oracle(self, document: Document) -> tuple[bool, ...]:
        """Sentences are added, the best first, while that brings them nearer to the summary (Nallapati et al. 2017)."""
        chosen, best, places = list[int](), 0.0, range(len(document.sentences))
        while len(chosen) < _MOST_SELECTED:
            scores = [self._rouge.overlap(_joined(document, {*chosen, at}), document.references) for at in places]
            if max(scores) <= best:
                break
            chosen, best = [*chosen, int(np.argmax(scores))], max(scores)
        return tuple(at in chosen for at in places)

    def _encode(self, documents: list[Document], labels: list[tuple[bool, ...]] | None) -> Encoded:
        windows, owners, cut = [], list[Ints](), 0
        for number, document in enumerate(documents):
            whole = self._tokenizer([" ".join(document.sentences)], special=True)
            tokens, cut = whole.truncated(self._max_length), cut + (len(whole.ids) > self._max_length)
            ends = np.cumsum([len(sentence) + 1 for sentence in document.sentences])
            owners.append(np.where(tokens.kinds == FIRST, np.searchsorted(ends, tokens.ends, "right"), -1))
            tags = np.append(labels[number] if labels else [IGNORED] * len(ends), IGNORED)
            windows.append(Window(tokens.ids, tokens.types, tags[owners[-1]]))
        warn_of_truncation(cut, "documents", self._max_length)
        references = [one.references for one in documents]

        def score(logits: Sequence[Floats]) -> Scores:
            return self._rouge.mean(list(map(self._select, documents, owners, logits)), references)

        leads = [_joined(one, range(self._count)) for one in documents]
        return Encoded(len(documents), windows, score, {} if labels else self._rouge.mean(leads, references))

    def _select(self, document: Document, owners: Ints, logits: Floats) -> str:
        odds = (logits[:, 1] - logits[:, 0])[: len(owners)]
        means = [own.mean() if len(own := odds[owners == at]) else -np.inf for at in range(len(document.sentences))]
        return _joined(document, np.argsort(np.negative(means), kind="stable")[: self._count].tolist())


def _joined(document: Document, chosen: Container[int]) -> str:
    return " ".join(sentence for at, sentence in enumerate(document.sentences) if at in chosen)
