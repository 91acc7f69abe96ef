"""Abstractive summaries: a decoder writes them from the encoder's states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.arrays import Ints
from .examples import Fields, Layout
from .results import Scores, TaskName
from .rouge import SUMMARIES, TEXTS, Rouge, references_in
from .task import Encoded, Head, Window, warn_of_truncation

_SUMMARY_TOKENS = 128
_SHAPE = "Summarising needs a text, in source, text or article, and its summary, in summary, target or highlights."


@dataclass(frozen=True)
class Article:
    text: str
    references: tuple[str, ...]


def articles_in(text: str | None, target: str | None) -> Layout[Article]:
    texts = [text] if text else TEXTS
    return Layout("document", texts, _SHAPE, partial(_article, texts, [target] if target else SUMMARIES))


def _article(texts: Sequence[str], summaries: Sequence[str], fields: Fields) -> Article:
    """The text may be a list of sentences."""
    if isinstance(text := fields.get(*texts), list):
        text = " ".join(fields.as_text(one, texts[0]).strip() for one in text if str(one or "").strip())
    return Article(fields.as_text(text, texts[0]), references_in(fields, summaries))


class Summarising:
    """It learns each document's first summary. The text and the summary are truncated."""

    name: TaskName = "summarisation"
    head: Head = "Seq2SeqLM"
    metric = "rouge1"
    baseline: str | None = "the first words"

    def __init__(
        self, splits: Sequence[list[Article]], tokenizer: Tokenizer, max_length: int, decode: Callable[[Ints], str]
    ) -> None:
        summaries = [one.references[0] for one in splits[0]]
        self.classes, self._rouge = list[str](), Rouge(summaries)
        self._tokenizer, self._max_length, self._decode = tokenizer, max_length, decode
        if not (bare := tokenizer([""], special=True)).trails[0] or len(bare.ids) >= max_length:
            raise InputError("Summarising needs a model that ends its texts with a special token, such as T5 or BERT.")
        self._words = round(float(np.median([len(summary.split()) for summary in summaries])))
        self.splits = [self._encode(split, scored=bool(at)) for at, split in enumerate(splits)]

    def _encode(self, articles: list[Article], *, scored: bool) -> Encoded:
        windows, room = [], min(_SUMMARY_TOKENS, self._max_length)
        texts, summaries = [one.text for one in articles], [one.references[0] for one in articles]
        cut = np.zeros(2, np.int64)
        for text, summary in zip(texts, summaries, strict=True):
            read, written = (self._tokenizer([one], special=True) for one in (text, summary))
            cut += len(read.ids) > self._max_length, len(written.ids) > room
            read = read.truncated(self._max_length)
            windows.append(Window(read.ids, read.types, written.truncated(room).ids[written.leads[0] :]))
        warn_of_truncation(cut[0], "documents", self._max_length)
        warn_of_truncation(0 if scored else cut[1], "training summaries", room)
        references, leads = (
            [one.references for one in articles],
            [" ".join(one.split()[: self._words]) for one in texts],
        )

        def score(written: Sequence[Ints]) -> Scores:
            return self._rouge.mean(list(map(self._decode, written)), references)

        return Encoded(len(articles), windows, score, self._rouge.mean(leads, references) if scored else {})
