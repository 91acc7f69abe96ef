"""The flags of `geometry` and `compare`."""

from collections.abc import Iterable
from typing import Any

from layertap.analysis.flags import TRANSFORMS, SpaceFlags, StudyFlags, WorkFlags
from layertap_engine.config.choices import Match, PathLike
from layertap_engine.config.declare import argument, flag, like
from layertap_engine.config.flags import ExtractFlags


class GeometryFlags(SpaceFlags, StudyFlags):
    transform: Any = flag(("zscore",), f"Measured beside the raw vectors: {TRANSFORMS}", "NAME")
    wordsim: PathLike | Iterable[PathLike] = flag((), "Score a table of word, word and rating.", "FILE")
    match: Match = like(ExtractFlags)
    min_count: int = flag(5, "How often a word must occur to be measured.")
    top: int = flag(5, "How many dimensions and words to list.")
    seed: int = like(WorkFlags, "For the samples behind r² and the explainable variance.")


class CompareFlags(SpaceFlags, StudyFlags):
    first: Any = argument("A store, or its path.")
    second: Any = argument("One with the same rows.")
    fit_on: Any = flag((), "Fit the transform on this: one for both, or one each.", "STORE")
    match: Match = like(ExtractFlags)
    min_count: int = like(GeometryFlags)
    top: int = like(GeometryFlags, "How many words to list.")
    sample: int = flag(10_000, "The most rows for the CKA across layers.")
    seed: int = like(WorkFlags, "For that sample.")
