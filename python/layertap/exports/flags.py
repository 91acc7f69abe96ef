"""The flags of `convert` and `export_onnx`."""

from typing import Literal

from layertap.analysis.flags import SpaceFlags, WorkFlags
from layertap_engine.config.choices import DType, PathLike
from layertap_engine.config.declare import Flags, flag, like
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import Layers

Export = Literal["arrow", "parquet", "npz", "neurox", "bert-jsonl", "projector", "saelens"]


class ConvertFlags(SpaceFlags):
    to: Export = flag(None, "The format.", required=True)
    output: PathLike = flag(None, "The file to write, or for projector and saelens the folder.", "PATH", required=True)
    dtype: DType | None = flag(
        None, "For arrow, parquet, npz and saelens. By default as stored, or float32 once computed."
    )
    context_size: int | None = flag(None, "For saelens: the rows in each sequence. By default 128.")
    seed: int = like(ExtractFlags, "For the projector's sample, if there are over 100,000 rows.")
    overwrite: bool = like(WorkFlags)
    quiet: bool = like(WorkFlags)


class ExportOnnxFlags(Flags):
    model: PathLike = like(ExtractFlags, in_cli=False)
    output: PathLike = like(ExtractFlags, metavar="FOLDER")
    revision: str | None = like(ExtractFlags)
    layers: Layers = like(ExtractFlags)
    overwrite: bool = like(WorkFlags, "Replace an export that is already there.")
