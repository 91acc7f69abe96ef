"""Save a study's result as JSON for `-o`, and as a figure for `--plot`."""

from typing import TypeVar

from layertap.flags.shared import StudyFlags
from layertap.output.drawing import SUFFIXES, draw, require_matplotlib
from layertap.output.files import check_output, writing
from layertap.output.results import SavedResult, to_json

AnyResult = TypeVar("AnyResult", bound=SavedResult)


class Saver:
    """Checks the output paths when it is made, so that a mistake in them shows before the study does any work."""

    def __init__(self, flags: StudyFlags) -> None:
        self._output = check_output(flags.output, "-o", [".json"], overwrite=flags.overwrite) if flags.output else None
        self._plot = check_output(flags.plot, "--plot", SUFFIXES, overwrite=flags.overwrite) if flags.plot else None
        if flags.plot:
            require_matplotlib()

    def save(self, result: AnyResult) -> AnyResult:
        """Write the files that the flags asked for, and return the result."""
        if self._output:
            with writing(self._output) as draft:
                draft.write_text(to_json(result) + "\n")
        if self._plot:
            draw(result.sheet(), self._plot)
        return result
