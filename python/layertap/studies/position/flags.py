"""Each of the three studies takes some of the flags of `position`, which refuses the others."""

from typing import Any

from layertap.analysis.flags import SpaceFlags, StudyFlags, WorkFlags
from layertap.views.choices import Combine
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import Device
from layertap_engine.config.declare import flag, like
from layertap_engine.config.flags import SITE_NAMES, CorpusFlags, ExtractFlags
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites

EXAMPLES, EPOCHS, NEIGHBOURS, POSITIONS = 10_000, 5, 5, 512


class _SharedFlags(StudyFlags):
    seed: int = like(WorkFlags, "For the splits, the moves and the training.")
    device: Device = like(ExtractFlags)


class AbsoluteFlags(SpaceFlags, _SharedFlags):
    sites: Sites | None = like(SpaceFlags, f"all, or some of {SITE_NAMES}. By default all that a STORE has.")
    folds: int | None = flag(None, "For a STORE: cross-validate in so many folds, as probe does.")


class EmbeddingFlags(_SharedFlags):
    model: Any = flag((), "One to compare, or for --reordering the one to run, by default BERT.", "ID|FOLDER")
    revision: str | None = like(ExtractFlags)
    max_length: int | None = flag(None, f"For --model: how many positions. By default {POSITIONS} at most.")
    top: int | None = flag(None, f"For --model: how many neighbours. By default {NEIGHBOURS}.")


class ReorderingFlags(CorpusFlags, _SharedFlags, omit=["pair_column"]):
    reordering: Any = flag(None, "Sentences to build the reordering task from.", "INPUT")
    model: Any = like(EmbeddingFlags)
    revision: str | None = like(ExtractFlags)
    layers: Layers = like(SpaceFlags)
    sites: Sites | None = like(AbsoluteFlags)
    combine: Combine | None = like(SpaceFlags)
    ablate: Ablate = like(ExtractFlags, "For --reordering, as in extract.")
    examples: int | None = flag(None, f"For --reordering: how many moves. By default {EXAMPLES:,}.")
    epochs: int | None = flag(None, f"For --reordering. By default {EPOCHS}, and thrice that from scratch.")


class PositionFlags(AbsoluteFlags, EmbeddingFlags, ReorderingFlags):
    model: Any = like(EmbeddingFlags)  # these two choose the study, so `--help` lists them first
    reordering: Any = like(ReorderingFlags)
