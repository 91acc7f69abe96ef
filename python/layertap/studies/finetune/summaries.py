"""The two summary tasks, and the ROUGE scores that they share.

Selection is extractive: it picks some of a document's sentences. Summarisation is abstractive: a decoder writes.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from layertap_engine.corpus.filters import word_key
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import InputError, log, require
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import FIRST
from layertap_kernels.arrays import Floats, Ints
from .examples import BadExample, ExampleFormat, Fields
from .results import Scores, TaskName
from .task import IGNORED, EncodedSplit, HeadName, ModelInput, Splits, warn_of_truncation

# "source" comes last, because in many tables it names where a text came from.
_TEXT_NAMES = ("sentences", "text", "article", "document", "source")
_SUMMARY_NAMES = ("summary", "target", "highlights", "abstract")
_LABEL_NAMES = ("labels", "source_labels", "label")
_SELECTION_DESCRIPTION = (
    "Selecting needs sentences, as a list in source, sentences or text. Beside them go labels, with 0 or 1 for each, "
    "or a summary, or both."
)
_SUMMARISATION_DESCRIPTION = (
    "Summarising needs a text, in source, text or article, and its summary, in summary, target or highlights."
)

_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")
_MAX_NON_ASCII_SHARE = 0.005
"""English has up to this share of letters outside a to z, in names and formulas."""
_MAX_ORACLE_SENTENCES = 3
"""The most sentences that are labelled as selected, where the labels are derived from a summary."""
_MAX_SUMMARY_TOKENS = 128


class Rouge:
    """ROUGE F scores, computed by Google's rouge-score.

    That library stems English words, and reads only a to z and digits. If the training summaries have other letters,
    whole words are compared instead.
    """

    def __init__(self, training_summaries: Sequence[str]) -> None:
        is_ascii = [letter.isascii() for summary in training_summaries for letter in summary if letter.isalpha()]
        is_english = is_ascii.count(False) <= _MAX_NON_ASCII_SHARE * len(is_ascii)
        if not is_english:
            log.info("The summaries are not in English letters, so ROUGE compares whole words, without stemming.")
        rouge_scorer = require("rouge_score.rouge_scorer", "Summaries are scored by ROUGE")
        tokenizers = require("rouge_score.tokenizers", "Summaries are scored by ROUGE")
        self._stem_word = cache(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)  # stemming is slow
        tokenizer = SimpleNamespace(tokenize=self._stems if is_english else _whole_words)
        self._scorer = rouge_scorer.RougeScorer(_ROUGE_KINDS, tokenizer=tokenizer)
        self._ngram_scorer = rouge_scorer.RougeScorer(("rouge1", "rouge2"), tokenizer=tokenizer)

    def _stems(self, text: str) -> list[str]:
        return [stem for word in text.split() for stem in self._stem_word(word)]

    def mean(self, summaries: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """Return the mean scores over some documents, given each one's summary and its list of references.

        Each score takes its best over a document's references. A document whose references are empty is left out.
        """
        scores = [
            self._scorer.score_multi(own_references, summary)
            for summary, own_references in zip(summaries, references, strict=True)
            if any(own_references)
        ]
        return {kind: sum(score[kind].fmeasure for score in scores) / max(1, len(scores)) for kind in _ROUGE_KINDS}

    def overlap(self, summary: str, references: Sequence[str]) -> float:
        """Return the sum of one summary's ROUGE-1 and ROUGE-2."""
        return float(sum(score.fmeasure for score in self._ngram_scorer.score_multi(references, summary).values()))


def _whole_words(text: str) -> list[str]:
    words = (text[start:end] for start, end in locate_words(text, "punctuation")[1])
    return [word_key(word, "casefold") for word in words if word[0].isalnum()]


def _parse_references(fields: Fields, names: Sequence[str]) -> tuple[str, ...]:
    """Read a field that holds one reference summary, or a list of them."""
    given = fields.require(*names)
    summaries = given if given and isinstance(given, list) else [given]
    return tuple(fields.as_text(summary, names[0]).strip() for summary in summaries)


@dataclass(frozen=True)
class Document:
    """An example for selection."""

    sentences: tuple[str, ...]
    labels: tuple[bool, ...] | None
    """Whether each sentence belongs in the summary. It is None if the file gives only the summary."""
    references: tuple[str, ...]

    def join(self, chosen: Container[int]) -> str:
        """Return the sentences with these numbers as one text, in the document's order."""
        return " ".join(sentence for number, sentence in enumerate(self.sentences) if number in chosen)


def document_format(text_column: str | None, target: str | None) -> ExampleFormat[Document]:
    """Return the format for selection. The `target` column may hold either the labels or the summary."""
    text_names = [text_column] if text_column else _TEXT_NAMES
    return ExampleFormat("document", text_names, _SELECTION_DESCRIPTION, partial(_parse_document, text_names, target))


def _parse_document(text_names: Sequence[str], target: str | None, fields: Fields) -> Document:
    items = _split_into_sentences(fields.require(*text_names))
    sentences = tuple(fields.as_text(item, text_names[0]).strip() if item else "" for item in items)
    if not any(sentences):
        raise BadExample(f"has no sentence. {_SELECTION_DESCRIPTION}")
    if target and not _zeros_and_ones(fields.require(target)):
        return Document(sentences, None, _parse_references(fields, [target]))

    given = fields.find(target) if target else fields.find(*_LABEL_NAMES)
    if given is None:
        return Document(sentences, None, _parse_references(fields, _SUMMARY_NAMES))
    marks = _zeros_and_ones(given)
    if len(marks) != len(sentences):
        raise BadExample(f"has {len(sentences)} sentences, and the labels {given!r:.40}. Give 0 or 1 for each.")
    labels = tuple(fields.as_boolean(mark, "labels") for mark in marks)
    if fields.find(*_SUMMARY_NAMES) is None:  # the labelled sentences serve as the reference
        return Document(sentences, labels, (" ".join(compress(sentences, labels)),))
    return Document(sentences, labels, _parse_references(fields, _SUMMARY_NAMES))


def _zeros_and_ones(given: object) -> list[str]:
    """Return the items of a list of labels, or of a cell such as "0 1 0". Return none if it holds anything else."""
    items = re.findall(r"[^\s,;'\"\[\]()]+", str(given).lower())
    return items if all(re.fullmatch(r"[01](\.0)?|true|false", item) for item in items) else []


def _split_into_sentences(given: object) -> list[object]:
    """Return the items of a list, or the sentences of a text, which is split by the rules of English."""
    if isinstance(given, list):
        return [item.strip() if isinstance(item, str) else item for item in given]
    if isinstance(given, str):
        import sentencex

        return [sentence for sentence in sentencex.segment("en", given) if sentence.strip()]
    return [given]


class SelectionTask:
    """The model tags every token with its sentence's label, and a sentence's score is the mean over its tokens.

    The best sentences are selected, as many as a training document has at the median. Sentences that lie beyond
    --max-length rank last.
    """

    name: TaskName = "selection"
    head: HeadName = "TokenClassification"
    metric = "rouge1"

    def __init__(self, splits: Splits[list[Document]], tokenizer: Tokenizer, max_length: int) -> None:
        self.classes = ["left", "selected"]
        self._rouge = Rouge([document.references[0] for document in splits.train])
        self._tokenizer = tokenizer
        self._max_length = max_length
        train_labels = [document.labels or self._oracle_labels(document) for document in splits.train]
        counts = [sum(labels) for labels in train_labels if any(labels)]
        if not counts:
            raise InputError("No training sentence is selected, or shares a word with its summary. Check --target.")
        self._count = int(np.median(counts))
        self.baseline: str | None = "the first sentence" if self._count == 1 else f"the first {self._count} sentences"
        self.splits = splits.map_held_out(self._encode(splits.train, train_labels), self._encode)

    def _oracle_labels(self, document: Document) -> tuple[bool, ...]:
        """Pick sentences greedily, while each raises the overlap with the summary (Nallapati et al. 2017)."""
        numbers = range(len(document.sentences))
        chosen: list[int] = []
        best_overlap = 0.0
        while len(chosen) < _MAX_ORACLE_SENTENCES:
            summaries = [document.join({*chosen, number}) for number in numbers]
            overlaps = [self._rouge.overlap(summary, document.references) for summary in summaries]
            if max(overlaps) <= best_overlap:
                break
            chosen.append(int(np.argmax(overlaps)))
            best_overlap = max(overlaps)
        return tuple(number in chosen for number in numbers)

    def _encode(self, documents: list[Document], train_labels: list[tuple[bool, ...]] | None = None) -> EncodedSplit:
        """Tokenize a split. Only the training split has labels, and only the others have a baseline."""
        inputs = []
        sentence_numbers: list[Ints] = []  # for each document, each token's sentence, or -1 for a special token
        truncated = 0
        for number, document in enumerate(documents):
            whole = self._tokenizer([" ".join(document.sentences)], special=True)
            if len(whole.ids) > self._max_length:
                truncated += 1
            tokens = whole.truncated(self._max_length)
            sentence_ends = np.cumsum([len(sentence) + 1 for sentence in document.sentences])
            sentence_of = np.where(tokens.kinds == FIRST, np.searchsorted(sentence_ends, tokens.ends, "right"), -1)
            sentence_numbers.append(sentence_of)
            labels = np.full(len(document.sentences) + 1, IGNORED)  # the extra one is at index -1
            if train_labels:
                labels[:-1] = train_labels[number]
            inputs.append(ModelInput(tokens.ids, tokens.types, labels[sentence_of]))
        warn_of_truncation(truncated, "documents", self._max_length)
        references = [document.references for document in documents]

        def score(logits: Sequence[Floats]) -> Scores:
            return self._rouge.mean(list(map(self._select, documents, sentence_numbers, logits)), references)

        baseline = {}
        if not train_labels:
            baseline = self._rouge.mean([document.join(range(self._count)) for document in documents], references)
        return EncodedSplit(len(documents), inputs, score, baseline)

    def _select(self, document: Document, sentence_of: Ints, logits: Floats) -> str:
        """Return the summary that the model's logits choose."""
        log_odds = (logits[:, 1] - logits[:, 0])[: len(sentence_of)]
        scores = []
        for number in range(len(document.sentences)):
            by_token = log_odds[sentence_of == number]
            scores.append(by_token.mean() if len(by_token) else -np.inf)
        ranking = np.argsort(np.negative(scores), kind="stable")
        return document.join(ranking[: self._count].tolist())


@dataclass(frozen=True)
class Article:
    """An example for summarisation."""

    text: str
    references: tuple[str, ...]


def article_format(text_column: str | None, target: str | None) -> ExampleFormat[Article]:
    text_names = [text_column] if text_column else _TEXT_NAMES
    summary_names = [target] if target else _SUMMARY_NAMES
    parse = partial(_parse_article, text_names, summary_names)
    return ExampleFormat("document", text_names, _SUMMARISATION_DESCRIPTION, parse)


def _parse_article(text_names: Sequence[str], summary_names: Sequence[str], fields: Fields) -> Article:
    text = fields.require(*text_names)
    if isinstance(text, list):
        sentences = [sentence for sentence in text if str(sentence or "").strip()]
        text = " ".join(fields.as_text(sentence, text_names[0]).strip() for sentence in sentences)
    return Article(fields.as_text(text, text_names[0]), _parse_references(fields, summary_names))


class SummarisationTask:
    """The model learns to write each article's first reference summary. Long texts and summaries are truncated."""

    name: TaskName = "summarisation"
    head: HeadName = "Seq2SeqLM"
    metric = "rouge1"
    baseline: str | None = "the first words"

    def __init__(
        self, splits: Splits[list[Article]], tokenizer: Tokenizer, max_length: int, model_folder: Path
    ) -> None:
        import transformers

        self.classes: list[str] = []
        self._tokenizer = tokenizer
        self._max_length = max_length
        # layertap's own tokenizer does not turn tokens back into text.
        self._detokenizer = transformers.AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        summaries = [article.references[0] for article in splits.train]
        self._rouge = Rouge(summaries)
        empty = tokenizer([""], special=True)
        if not empty.trails[0] or len(empty.ids) >= max_length:
            raise InputError("Summarising needs a model that ends its texts with a special token, such as T5 or BERT.")
        self._baseline_words = round(float(np.median([len(summary.split()) for summary in summaries])))
        self.splits = splits.map_held_out(self._encode(splits.train, is_training=True), self._encode)

    def _encode(self, articles: list[Article], *, is_training: bool = False) -> EncodedSplit:
        summary_room = min(_MAX_SUMMARY_TOKENS, self._max_length)
        inputs = []
        truncated_texts = truncated_summaries = 0
        for article in articles:
            text = self._tokenizer([article.text], special=True)
            summary = self._tokenizer([article.references[0]], special=True)
            if len(text.ids) > self._max_length:
                truncated_texts += 1
            if len(summary.ids) > summary_room:
                truncated_summaries += 1
            text = text.truncated(self._max_length)
            labels = summary.truncated(summary_room).ids[summary.leads[0] :]  # the decoder adds its own start token
            inputs.append(ModelInput(text.ids, text.types, labels))
        warn_of_truncation(truncated_texts, "documents", self._max_length)
        references = [article.references for article in articles]

        def score(generated: Sequence[Ints]) -> Scores:
            summaries = [str(self._detokenizer.decode(ids, skip_special_tokens=True)) for ids in generated]
            return self._rouge.mean(summaries, references)

        if is_training:
            warn_of_truncation(truncated_summaries, "training summaries", summary_room)
            return EncodedSplit(len(articles), inputs, score)
        openings = [" ".join(article.text.split()[: self._baseline_words]) for article in articles]
        return EncodedSplit(len(articles), inputs, score, self._rouge.mean(openings, references))
