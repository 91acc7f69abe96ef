"""The flags of `probe`."""

from collections.abc import Iterable
from typing import Any, Literal

from layertap.analysis.flags import SpaceFlags, StudyFlags, WorkFlags
from layertap.views.choices import Exclude, Join, Kind
from layertap_engine.config.choices import Device, PathLike
from layertap_engine.config.declare import flag, like
from layertap_engine.config.flags import ExtractFlags

ProbeName = Literal["linear", "mlp", "structural"]
TRIALS, RANK = 10, 128


class ProbeFlags(SpaceFlags, StudyFlags):
    train: Any = flag(None, "In place of one STORE.", "STORE", several=True)
    dev: Any = flag(None, "Decides when to stop, and which trial wins. Else a tenth of --train.", "STORE", several=True)
    test: Any = flag(None, "Gives the figures. Else a tenth of --train.", "STORE", several=True)
    target: str | None = flag(None, "upos, deprel, or any column of the rows, records or pairs.", "COLUMN")
    exclude: Exclude = flag((), "Leave out this label's examples.", "LABEL")
    kind: Kind | None = flag(None, "What an example is. By default a row, or for deprel a word and its head.")
    pairs: Any = flag((), "A table of record, first, second and labels, for each store.", "FILE")
    join: Join = flag("concat", "How the two vectors of an arc or a pair become one.")
    probe: ProbeName = flag(
        "linear", "mlp gives the tightest bound. structural recovers the tree, and takes no --target."
    )
    trials: int | None = flag(None, f"How many MLPs to try. By default {TRIALS}.")
    rank: int | None = flag(None, f"Of the structural probe. By default {RANK}.")
    control: str | Iterable[str] = flag((), "identity, task, vectors:FILE or store:PATH[@LAYER].", "NAME")
    conditional: bool = flag(False, "Also measure what each layer adds to layer 0.")
    mdl: bool = flag(False, "Also measure the online code length.")
    predictions: PathLike | None = flag(None, "Save the test predictions, as Parquet, Arrow, CSV or JSONL.", "FILE")
    seed: int = like(WorkFlags, "For the split, the training and the intervals.")
    device: Device = like(ExtractFlags)
