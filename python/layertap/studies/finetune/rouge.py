"""ROUGE, by Google's rouge-score, and the fields that hold summaries."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

from layertap_engine.system.errors import log
from layertap_engine.system.extras import require
from .examples import Fields
from .results import Scores

TEXTS = "sentences", "text", "article", "document", "source"  # elsewhere, the last is where a text came from
SUMMARIES = "summary", "target", "highlights", "abstract"
_KINDS = "rouge1", "rouge2", "rougeL"


class Rouge:
    def __init__(self) -> None:
        scorer, tokenizers = (
            require(f"rouge_score.{name}", "Summaries are scored by ROUGE") for name in ("rouge_scorer", "tokenizers")
        )
        self._stem_word = cache(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)  # stemming is slow
        self._all, self._grams = (
            scorer.RougeScorer(kinds, tokenizer=SimpleNamespace(tokenize=self._stems)) for kinds in (_KINDS, _KINDS[:2])
        )

    def _stems(self, text: str) -> list[str]:
        return [stem for word in text.split() for stem in self._stem_word(word)]

    def mean(self, summaries: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """F scores, with stemming. Of several references, each score takes the best. An empty one does not count."""
        each = [self._all.score_multi(own, said) for said, own in zip(summaries, references, strict=True) if any(own)]
        return {kind: sum(one[kind].fmeasure for one in each) / max(1, len(each)) for kind in _KINDS}

    def overlap(self, summary: str, references: Sequence[str]) -> float:
        """ROUGE-1 plus ROUGE-2."""
        return float(sum(score.fmeasure for score in self._grams.score_multi(references, summary).values()))

    def warn_of_other_scripts(self, references: Sequence[str]) -> None:
        if unread := sum(2 * len("".join(self._stems(one))) < sum(map(str.isalpha, one)) for one in references):
            log.warning("ROUGE reads only a to z and digits, so it misses most of %d summaries.", unread)


def references_in(fields: Fields, names: Sequence[str]) -> tuple[str, ...]:
    """One summary, or a list of them."""
    given = fields.get(*names)
    return tuple(
        fields.as_text(one, names[0]).strip() for one in (given if given and isinstance(given, list) else [given])
    )
