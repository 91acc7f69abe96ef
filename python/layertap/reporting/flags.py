"""The flags of `report`."""

from collections.abc import Iterable, Sequence
from typing import Any

from layertap.analysis.flags import TRANSFORMS, SpaceFlags, WorkFlags
from layertap_engine.config.choices import Match, PathLike
from layertap_engine.config.declare import argument, flag, like
from layertap_engine.config.flags import ExtractFlags


class ReportFlags(SpaceFlags, WorkFlags):
    store: Any = argument("A store or its path, or None for a page of `results` alone.")
    output: PathLike = flag(None, "The page to write, such as report.html.", "FILE", required=True)
    words: PathLike | Iterable[str] | None = like(
        ExtractFlags, "Map these words' senses. By default, some with several."
    )
    word: str | Sequence[str] = like(ExtractFlags)
    match: Match = like(ExtractFlags)
    by: str | None = flag(None, "Colour the dots by this column, and not by their clusters.", "COLUMN")
    results: object = flag((), "Add another command's result, as it saved it with -o.", "FILE")
    transform: Any = flag("zscore", f"Shown beside the raw vectors: {TRANSFORMS}", "NAME")
    figures: PathLike | None = flag(None, "Also save every figure there, as PNG and SVG.", "FOLDER")
    seed: int = like(WorkFlags, "For the samples and the clusters.")
