"""The flags of `senses`."""

from collections.abc import Iterable
from typing import Any, Literal

from layertap.analysis.flags import SpaceFlags, StudyFlags, WorkFlags
from layertap_engine.config.choices import Match, PathLike
from layertap_engine.config.declare import flag, like
from layertap_engine.config.flags import ExtractFlags

Method = Literal["auto", "substitutes", "linkage", "kmeans"]


class SensesFlags(SpaceFlags, StudyFlags):
    word: str | None = flag(None, "The word to study. With --test it may be left out, for every word.", "WORD")
    words: PathLike | Iterable[str] | None = like(ExtractFlags, "The same as --word, so one word.", metavar="WORD")
    match: Match = like(ExtractFlags)
    clusters: int | None = flag(None, "How many senses. By default, the silhouette picks 1 to 8.")
    method: Method = flag(
        "auto", "How to cluster. auto: a masked model's last layer by substitutes, others by linkage."
    )
    target: str | None = flag(None, "The true senses, to hold the clusters against or to train on.", "COLUMN")
    test: Any = flag(None, "Disambiguate its occurrences by nearest centroid. --where applies.", "STORE", several=True)
    by: str | None = flag(None, "Measure the change between groups, such as year or source.", "COLUMN")
    sentence: str | None = flag(None, "Find the occurrences nearest to the word in this sentence.", "TEXT")
    model: PathLike | None = flag(None, "For --sentence and substitutes, if the store's model has moved.", "ID|FOLDER")
    top: int = flag(3, "How many sentences to quote in each list.")
    seed: int = like(WorkFlags, "For the clustering.")
