"""The flags of `info`."""

from typing import Any

from layertap_engine.config.choices import PathLike
from layertap_engine.config.declare import Flags, argument, flag


class InfoFlags(Flags):
    store: Any = argument("A store, or its path. A view reports on its whole store.")
    verify: bool = flag(False, "Read every file, and check it against its checksum.")
    audit: bool = flag(False, "Run a sample of its records again in float32, and measure the stored vectors' error.")
    model: PathLike | None = flag(None, "For --audit, if the store's model has moved.", "ID|FOLDER")
