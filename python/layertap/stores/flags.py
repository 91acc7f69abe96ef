"""The flags of `info` and `label`."""

from typing import Any, Literal

from layertap_engine.config.choices import Inputs, Names, PathLike
from layertap_engine.config.declare import Flags, argument, flag, like
from layertap_engine.config.flags import CorpusFlags

KeyMatch = Literal["exact", "casefold"]


class InfoFlags(Flags):
    store: Any = argument("A store, or its path. A view reports on its whole store.")
    verify: bool = flag(False, "Read every file, and check it against its checksum.")
    audit: bool = flag(False, "Run a sample of its records again in float32, and measure the stored vectors' error.")
    model: PathLike | None = flag(None, "For --audit, if the store's model has moved.", "ID|FOLDER")


class LabelFlags(Flags):
    store: Any = argument("A store, or its path. Of a view, only its own rows are labelled.")
    table: Inputs = argument("A file, a data frame, a dictionary of columns, or a list of dictionaries.")
    on: Names | None = flag(
        None,
        "The keys: row, text, or any columns of the rows or records. Write OURS=THEIRS if the table has another name. "
        "By default record, and index too if the table has it.",
        "COLUMNS",
    )
    match: KeyMatch = flag("exact", "When two texts are one key.")
    as_text: Names = flag((), "Keep this column as it is written, even if it looks like numbers.", "COLUMN")
    sheet: str | None = like(CorpusFlags)
    encoding: str | None = like(CorpusFlags)
    overwrite: bool = flag(False, "Replace earlier labels of the same name, on every row.")
