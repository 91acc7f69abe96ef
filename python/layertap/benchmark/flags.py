"""The flags of `bench`."""

from layertap_engine.config.choices import BackendName, Device, PathLike, Precision
from layertap_engine.config.declare import Flags, flag, like
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import Layers


class BenchFlags(Flags):
    model: PathLike = like(ExtractFlags, "A Hugging Face id, a folder, or random: BERT-base with random weights.")
    revision: str | None = like(ExtractFlags)
    layers: Layers = like(ExtractFlags)
    precision: Precision = like(ExtractFlags)
    no_vectors: bool = like(ExtractFlags)
    device: Device = like(ExtractFlags)
    backend: BackendName = like(ExtractFlags)
    threads: int | None = like(ExtractFlags)
    seconds: float = flag(30, "About how long to measure for.", "N")
