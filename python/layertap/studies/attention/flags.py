"""The flags of `attention`."""

from collections.abc import Iterable

from layertap.analysis.flags import StudyFlags, WorkFlags
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import DEFAULT_MODEL, ControlTokens, Inputs, PathLike, Spacing
from layertap_engine.config.declare import flag, like
from layertap_engine.config.flags import CorpusFlags, ExtractFlags
from layertap_engine.config.layers import Layers


class AttentionFlags(CorpusFlags, StudyFlags):
    inputs: Inputs = like(ExtractFlags)
    model: PathLike | Iterable[PathLike] = flag((DEFAULT_MODEL,), "Give two to compare them head by head.", "ID|FOLDER")
    revision: str | None = like(ExtractFlags)
    layers: Layers = like(ExtractFlags)
    ablate: Ablate = like(ExtractFlags, "position, order, weights, head-uniform:L.H or head-zero:L.H, as in extract.")
    max_length: int | None = like(ExtractFlags)
    start_token: str | None = like(ExtractFlags)
    control_tokens: ControlTokens = like(ExtractFlags)
    spacing: Spacing = like(ExtractFlags)
    records: str | int | Iterable[int] | None = flag(
        None, "Save these records' full maps. They count from 0.", "0,5,9-12"
    )
    maps: PathLike | None = flag(None, "The .npz file that they go into.", "FILE")
    seed: int = like(WorkFlags, "For --ablate order and weights.")
