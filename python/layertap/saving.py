"""`-o` and `--plot`: checked before the work, and written after it."""

from typing import TypeVar

from layertap.outputs import check_output, writing
from layertap.reporting.drawing import SUFFIXES, draw, figure_class
from layertap.reporting.sheets import sheet_of
from layertap.serialise import to_json
from layertap_engine.corpus.paths import PathLike

Result = TypeVar("Result")


class Saver:
    def __init__(self, output: PathLike | None, plot: PathLike | None, *, overwrite: bool) -> None:
        self._output = check_output(output, "-o", [".json"], overwrite=overwrite) if output else None
        self._plot = check_output(plot, "--plot", SUFFIXES, overwrite=overwrite) if plot else None
        if plot:
            figure_class()

    def save(self, result: Result) -> Result:
        if self._output:
            with writing(self._output) as draft:
                draft.write_text(to_json(result) + "\n")
        if self._plot:
            draw(sheet_of(result), self._plot)
        return result
