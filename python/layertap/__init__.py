"""Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

The names in `__all__` are the public interface. Each is imported on first use, so that `layertap --help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from layertap_engine.errors import InputError, LayertapError

if TYPE_CHECKING:
    from layertap.anisotropy import Dimension, LayerAnisotropy, Stats, stats
    from layertap.encoder import Encoder
    from layertap.extraction import extract
    from layertap.onnx_export import export_onnx
    from layertap.overview import Counts, Info, info
    from layertap.store import Batch, Statistics, Store, open
    from layertap.throughput import Bench, Workload, bench

__all__ = [
    "Batch",
    "Bench",
    "Counts",
    "Dimension",
    "Encoder",
    "Info",
    "InputError",
    "LayerAnisotropy",
    "LayertapError",
    "Statistics",
    "Stats",
    "Store",
    "Workload",
    "bench",
    "export_onnx",
    "extract",
    "info",
    "open",
    "stats",
]

_MODULES = {
    "anisotropy": ("Dimension", "LayerAnisotropy", "Stats", "stats"),
    "encoder": ("Encoder",),
    "extraction": ("extract",),
    "onnx_export": ("export_onnx",),
    "overview": ("Counts", "Info", "info"),
    "store": ("Batch", "Statistics", "Store", "open"),
    "throughput": ("Bench", "Workload", "bench"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("layertap")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"layertap.{module}"), name)
        raise AttributeError(f"module 'layertap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
