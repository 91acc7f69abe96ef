"""The flags of `probe`."""

from collections.abc import Iterable
from typing import Any, Literal

from layertap.analysis.flags import SpaceFlags, StudyFlags, WorkFlags
from layertap.views.choices import Exclude, Join, Kind
from layertap_engine.config.choices import Device, PathLike
from layertap_engine.config.declare import flag, like
from layertap_engine.config.flags import ExtractFlags

ProbeName = Literal["linear", "mlp", "structural"]
TaskName = Literal["auto", "classify", "regress"]
TRIALS, RANK = 10, 128


class ProbeFlags(SpaceFlags, StudyFlags):
    train: Any = flag(None, "In place of one STORE.", "STORE", several=True)
    dev: Any = flag(None, "Decides when to stop, and which trial wins. Else a tenth of --train.", "STORE", several=True)
    test: Any = flag(None, "Gives the figures. Else a tenth of --train.", "STORE", several=True)
    split_by: str | None = flag(None, "Divide one store by a column that holds train, dev and test.", "COLUMN")
    folds: int | None = flag(
        None, "Test on each of so many parts in turn. By default 5 if a tenth would be a small test, and otherwise 1."
    )
    target: str | Iterable[str] | None = flag(
        None, "upos, deprel, or any column of the rows, records or pairs.", "COLUMN", several=True
    )
    task: TaskName = flag("auto", "auto regresses on measurements, and otherwise classifies.")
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
    seeds: int = flag(1, "Run with so many seeds, from --seed on, and give the mean and the spread.")
    table: PathLike | None = flag(None, "Save every figure as a tidy table: CSV, Parquet, Arrow or JSONL.", "FILE")
    name: str | Iterable[str] = flag((), "What figures call a target, a control or the probe.", "KEY=NAME")
    device: Device = like(ExtractFlags)
