"""`-o` and `--plot`: checked before the work, and written after it."""

from collections.abc import Callable
from typing import TypeVar

from layertap.flags.shared import StudyFlags
from layertap.output.charts import Sheet
from layertap.output.drawing import SUFFIXES, draw, figure_class
from layertap.output.files import check_output, writing
from layertap.output.serialise import to_json

Result = TypeVar("Result")


class Saver:
    def __init__(self, flags: StudyFlags) -> None:
        self._output = check_output(flags.output, "-o", [".json"], overwrite=flags.overwrite) if flags.output else None
        self._plot = check_output(flags.plot, "--plot", SUFFIXES, overwrite=flags.overwrite) if flags.plot else None
        if flags.plot:
            figure_class()

    def save(self, result: Result, sheet: Callable[[Result], Sheet]) -> Result:
        if self._output:
            with writing(self._output) as draft:
                draft.write_text(to_json(result) + "\n")
        if self._plot:
            draw(sheet(result), self._plot)
        return result
