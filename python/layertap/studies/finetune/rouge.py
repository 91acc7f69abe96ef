"""ROUGE, by Google's rouge-score, and the fields that hold summaries."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

from layertap_engine.corpus.filters import word_key
from layertap_engine.corpus.words import locate_words
from layertap_engine.system.errors import log
from layertap_engine.system.extras import require
from .examples import Fields
from .results import Scores

TEXTS = "sentences", "text", "article", "document", "source"  # elsewhere, the last is where a text came from
SUMMARIES = "summary", "target", "highlights", "abstract"
_KINDS = "rouge1", "rouge2", "rougeL"
_OTHER_LETTERS = 0.005
"""English has up to this share of other letters, in names and formulas."""


class Rouge:
    def __init__(self, summaries: Sequence[str]) -> None:
        """rouge-score reads only a to z and digits. Where the training `summaries` need more, words are whole."""
        letters = [letter.isascii() for summary in summaries for letter in summary if letter.isalpha()]
        is_english = letters.count(False) <= _OTHER_LETTERS * len(letters)
        if not is_english:
            log.info("The summaries are not in English letters, so ROUGE compares whole words, without stemming.")
        scorer, tokenizers = (
            require(f"rouge_score.{name}", "Summaries are scored by ROUGE") for name in ("rouge_scorer", "tokenizers")
        )
        self._stem_word = cache(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)  # stemming is slow
        tokenizer = SimpleNamespace(tokenize=self._stems if is_english else _whole_words)
        self._all, self._grams = (scorer.RougeScorer(kinds, tokenizer=tokenizer) for kinds in (_KINDS, _KINDS[:2]))

    def _stems(self, text: str) -> list[str]:
        return [stem for word in text.split() for stem in self._stem_word(word)]

    def mean(self, summaries: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """F scores, with stemming. Of several references, each score takes the best. An empty one does not count."""
        each = [self._all.score_multi(own, said) for said, own in zip(summaries, references, strict=True) if any(own)]
        return {kind: sum(one[kind].fmeasure for one in each) / max(1, len(each)) for kind in _KINDS}

    def overlap(self, summary: str, references: Sequence[str]) -> float:
        """ROUGE-1 plus ROUGE-2."""
        return float(sum(score.fmeasure for score in self._grams.score_multi(references, summary).values()))


def _whole_words(text: str) -> list[str]:
    words = (text[start:end] for start, end in locate_words(text, "punctuation")[1])
    return [word_key(word, "casefold") for word in words if word[0].isalnum()]


def references_in(fields: Fields, names: Sequence[str]) -> tuple[str, ...]:
    """One summary, or a list of them."""
    given = fields.get(*names)
    return tuple(
        fields.as_text(one, names[0]).strip() for one in (given if given and isinstance(given, list) else [given])
    )
