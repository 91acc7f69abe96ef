"""The flags of `finetune`."""

from typing import Any, Literal

from layertap.analysis.flags import StudyFlags, WorkFlags
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import Device, Inputs, PathLike
from layertap_engine.config.declare import argument, flag, like
from layertap_engine.config.flags import CorpusFlags, ExtractFlags

TaskFlag = Literal["auto", "classify", "tag", "answer", "choose", "coreference", "select", "summarise"]


class FinetuneFlags(CorpusFlags, StudyFlags):
    inputs: Inputs | None = argument("One corpus, as for `extract`, to be split by text.")
    output: Any = flag(None, "The checkpoint to write.", "FOLDER", required=True)
    train: Inputs | None = flag(None, "In place of one INPUT.", "INPUT")
    dev: Inputs | None = flag(None, "Decides which epoch is kept. Else a tenth of --train.", "INPUT")
    test: Inputs | None = flag(None, "Gives the figures, for each file and for all. Else a tenth of --train.", "INPUT")
    task: TaskFlag = flag("auto", "auto classifies or tags a --target, and without one answers questions.")
    target: str | None = flag(None, "The column of the labels, or of the summaries.", "COLUMN")
    model: PathLike = like(ExtractFlags)
    revision: str | None = like(ExtractFlags)
    ablate: Ablate = flag((), "Train, and save, without the encoder's positions.", "position")
    depth: int | None = flag(None, "Train so many new blocks on the model's frozen word embeddings.")
    heads: int | None = flag(None, "The attention heads in each of those. By default, as many as the model has.")
    epochs: int = flag(3, "Passes over the training split.")
    batch_size: int = flag(32, "Inputs in each step.")
    learning_rate: float = flag(5e-5, "At its peak, after a tenth of the steps.", "RATE")
    max_length: int | None = like(ExtractFlags)
    seed: int = like(WorkFlags, "For the split, the head and the training.")
    device: Device = like(ExtractFlags)
    overwrite: bool = like(WorkFlags, "Replace a checkpoint that finetune saved there.")
