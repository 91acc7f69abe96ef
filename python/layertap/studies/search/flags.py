"""The flags of `search`."""

from layertap.analysis.flags import SpaceFlags, WorkFlags
from layertap_engine.config.choices import PathLike
from layertap_engine.config.declare import flag, like


class SearchFlags(SpaceFlags):
    row: int | None = flag(None, "Find the rows nearest to this one, counted from 0.", least=0)
    sentence: str | None = flag(None, "Find the rows nearest to --word in this text.", "TEXT")
    word: str | None = flag(None, "Its first occurrence in --sentence counts. A store of sentences needs none.", "WORD")
    dim: int | None = flag(None, "Find the rows where this dimension or neuron is highest, counted from 0.", least=0)
    top: int = flag(10, "How many rows to find in each layer.")
    model: PathLike | None = flag(None, "For --sentence, if the store's model has moved.", "ID|FOLDER")
    threads: int | None = like(WorkFlags)
