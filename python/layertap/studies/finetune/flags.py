"""The flags of `finetune`."""

from typing import Any

from layertap.analysis.flags import StudyFlags, WorkFlags
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import Device, Inputs, PathLike
from layertap_engine.config.declare import argument, flag, like
from layertap_engine.config.flags import CorpusFlags, ExtractFlags


class FinetuneFlags(CorpusFlags, StudyFlags):
    inputs: Inputs | None = argument("One corpus, as for `extract`, to be split by text.")
    output: Any = flag(None, "The checkpoint to write.", "FOLDER", required=True)
    train: Inputs | None = flag(None, "In place of one INPUT.", "INPUT")
    dev: Inputs | None = flag(None, "Decides which epoch is kept. Else a tenth of --train.", "INPUT")
    test: Inputs | None = flag(None, "Gives the figures. Else a tenth of --train.", "INPUT")
    target: str | None = flag(None, "A label of each record, or of each word. Leave it out for SQuAD.", "COLUMN")
    model: PathLike = like(ExtractFlags)
    revision: str | None = like(ExtractFlags)
    ablate: Ablate = flag((), "Train, and save, without position embeddings.", "position")
    epochs: int = flag(3, "Passes over the training split.")
    batch_size: int = flag(32, "Inputs in each step.")
    learning_rate: float = flag(5e-5, "At its peak, after a tenth of the steps.", "RATE")
    max_length: int | None = like(ExtractFlags)
    seed: int = like(WorkFlags, "For the split, the head and the training.")
    device: Device = like(ExtractFlags)
    overwrite: bool = like(WorkFlags, "Replace a checkpoint that finetune saved there.")
