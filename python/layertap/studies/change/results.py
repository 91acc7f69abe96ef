"""What `layertap.change` returns, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from layertap.output.results import SavedResult
from layertap.output.sheet import Chart, Line, LineChart, Sheet, Table, decimal
from layertap.views.choices import transform_name
from layertap_engine.system.errors import counted

LEVEL = 0.05
"""The level at which a test is called significant."""
_SHIFTED_SHARE = 0.25
"""The corpus as a whole is taken to differ if more than this share of its commonest words do."""
_RANKED_IN_CHART, _LINES_IN_CHART, _NAMES_LISTED = 14, 5, 8


@dataclass(frozen=True)
class WordPeriod:
    """A word in one of the periods in which it was measured."""

    name: str
    count: int
    """The number of its occurrences."""
    texts: int
    """The number of different texts that were measured."""
    spread: float
    """The mean cosine distance between two of those texts."""
    from_first: float
    """The score between the word's first period and this one."""
    shares: tuple[float, ...]
    """The share of each of the word's senses."""


@dataclass(frozen=True)
class WordChange:
    """One word's change. With more than two periods, each distance is the mean over all pairs of them."""

    word: str
    score: float
    """The mean cosine distance between periods, less that within them. Without a change, it lies around 0."""
    p: float
    """How often the score is reached if the periods of the texts are shuffled."""
    q: float
    """The false discovery rate at which the word is significant, among all the ranked words."""
    chance: float
    """The score that 5% of those shuffles exceed."""
    apd: float
    """The average pairwise distance: the mean cosine distance between periods, with no adjustment."""
    means: float
    """The cosine distance between the periods' mean vectors."""
    jsd: float
    """The Jensen-Shannon divergence between the periods' shares of the senses, in bits: from 0 to 1."""
    periods: tuple[WordPeriod, ...]
    by_layer: tuple[float, ...] = ()
    """The score in each of the result's `layers`."""


@dataclass(frozen=True)
class Baseline:
    """How much the store's commonest words change, which shows whether the corpus differs as a whole."""

    words: int
    score: float
    """The median of their scores."""
    significant: int
    """How many of them have a p of 0.05 or less."""

    @property
    def is_shifted(self) -> bool:
        return self.significant > _SHIFTED_SHARE * self.words


@dataclass(frozen=True)
class WordChanges(SavedResult):
    store: str
    model: str
    transform: str | None
    layers: tuple[str, ...]
    """The names of the layers that were scored. All measures but `by_layer` are of the last."""
    by: str
    group_by: str | None
    periods: tuple[str, ...]
    min_count: int
    permutations: int
    """The most permutations that a word's test could take."""
    shift_removed: bool
    baseline: Baseline | None
    """It is None if the store has too few other words."""
    words: tuple[WordChange, ...]
    """Every word that was measured, with the highest score first."""
    skipped: tuple[str, ...]
    """The words that were asked for, and are too rare to measure."""
    top: int
    """The number of words that the table shows."""

    def sheet(self) -> Sheet:
        model = f"{self.model}, layer {self.layers[-1]}, {transform_name(self.transform)}"
        if self.shift_removed:
            model += ", common shift removed"
        significant = sum(word.q <= LEVEL for word in self.words)
        grouped = f", where a text is all the records of one {self.group_by}" if self.group_by else ""
        facts = {
            "model": model,
            "periods": f"{len(self.periods)} of {self.by}: {listed(self.periods)}",
            "texts": f"at least {self.min_count} in a period{grouped}",
            "words": f"{len(self.words):,} ranked, and {significant:,} with q ≤ {LEVEL}",
            "too rare": listed(self.skipped),
        }
        if baseline := self.baseline:
            facts["baseline"] = (
                f"of {counted(baseline.words, 'common word')}, {baseline.significant} with p ≤ {LEVEL}, "
                f"and a median score of {decimal(baseline.score, 4)}"
            )
        return Sheet(f"Change of meaning by {self.by}", facts, [_ranking_table(self)], _charts(self), caption=model)


def listed(names: Sequence[str]) -> str:
    """Join some names with commas, leaving out the middle of a long list."""
    return ", ".join(names if len(names) <= _NAMES_LISTED else [*names[: _NAMES_LISTED - 1], "…", names[-1]])


def _ranking_table(result: WordChanges) -> Table:
    def row(word: WordChange) -> list[str]:
        texts = [period.texts for period in word.periods]
        sizes = (
            f"{texts[0]:,} + {texts[1]:,}" if len(result.periods) == 2 else f"{sum(texts):,} in {len(texts)} periods"
        )
        distances = [decimal(distance) for distance in (word.apd, word.means, word.jsd)]
        senses = str(len(word.periods[0].shares))
        return [word.word, decimal(word.score, 4), f"{word.p:.2g}", f"{word.q:.2g}", *distances, senses, sizes]

    notes = [
        "The score is the mean cosine distance between periods (APD), less that within them.",
        "p is from shuffling whole texts, and q corrects it for the number of words. Rare words score high by chance.",
        "means is the distance between the periods' means, and JSD between their senses. Both grow as texts get fewer.",
    ]
    if result.baseline and result.baseline.is_shifted:
        notes.append("Many common words differ too, so a small p need not be a change of the word's own.")
    if len(result.words) > result.top:
        notes.append(f"These are the first {result.top:,} words. --top shows more, and the JSON has all.")
    headers = ["word", "score", "p", "q", "APD", "means", "JSD", "senses", "texts"]
    return Table(headers, [row(word) for word in result.words[: result.top]], align="<>", notes=notes)


def _charts(result: WordChanges) -> list[Chart]:
    words = result.words[: result.top]
    charts: list[Chart] = [_ranking_chart(words[:_RANKED_IN_CHART], result.baseline)]
    if len(result.periods) > 2:
        charts.append(_periods_chart(words[:_LINES_IN_CHART], result))
    if len(result.layers) > 1:
        lines = [Line(word.word, word.by_layer) for word in words[:_LINES_IN_CHART]]
        note = "Each line is a word's score in every layer. It is high where the layer tells the word's periods apart."
        charts.append(LineChart("Score by layer", result.layers, lines, note, y_label="Score"))
    return charts


def _ranking_chart(words: Sequence[WordChange], baseline: Baseline | None) -> LineChart:
    lines = [
        Line("score", [word.score for word in words]),
        Line("chance (p = 0.05)", [word.chance for word in words], dashed=True),
    ]
    note = (
        "The score is how much farther apart a word's uses are between periods than within them. A high score means a "
        "large change, and an unchanged word passes the dashed line one time in twenty."
    )
    levels = {"median of common words": baseline.score} if baseline else {"no change": 0.0}
    ticks = [word.word for word in words]
    return LineChart("The words that change most", ticks, lines, note, levels, x_label="word", y_label="Score")


def _periods_chart(words: Sequence[WordChange], result: WordChanges) -> LineChart:
    lines = []
    for word in words:
        scores = {period.name: period.from_first for period in word.periods}
        lines.append(Line(word.word, [scores.get(name) for name in result.periods]))
    note = (
        "Each line is the score between a word's first period and every later one. It is high where the word has moved "
        "far from its first use, and has a gap where the word is too rare."
    )
    return LineChart("Change since the first period", result.periods, lines, note, x_label=result.by, y_label="Score")
