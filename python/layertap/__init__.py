"""Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

The names in `__all__`, and `Vectorizer`, are the public interface. Each is imported on first use, so that
`layertap --help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from layertap_engine.errors import InputError, LayertapError

if TYPE_CHECKING:
    from layertap.anisotropy import Dimension, LayerAnisotropy, Stats, stats
    from layertap.encoder import Encoder
    from layertap.exports.convert import convert
    from layertap.extraction import extract
    from layertap.featurizing.features import Features
    from layertap.featurizing.vectorizer import Vectorizer as Vectorizer
    from layertap.onnx_export import export_onnx
    from layertap.overview import Counts, Info, info
    from layertap.probing.probe import probe
    from layertap.probing.results import (
        CodeLength,
        Conditional,
        Control,
        LayerProbe,
        LayerStructure,
        Probe,
        Sizes,
        StructuralProbe,
    )
    from layertap.store import Batch, Statistics, Store, open
    from layertap.throughput import Bench, Workload, bench

__all__ = [
    "Batch",
    "Bench",
    "CodeLength",
    "Conditional",
    "Control",
    "Counts",
    "Dimension",
    "Encoder",
    "Features",
    "Info",
    "InputError",
    "LayerAnisotropy",
    "LayerProbe",
    "LayerStructure",
    "LayertapError",
    "Probe",
    "Sizes",
    "Statistics",
    "Stats",
    "Store",
    "StructuralProbe",
    "Workload",
    "bench",
    "convert",
    "export_onnx",
    "extract",
    "info",
    "open",
    "probe",
    "stats",
]

_MODULES = {
    "anisotropy": ("Dimension", "LayerAnisotropy", "Stats", "stats"),
    "encoder": ("Encoder",),
    "extraction": ("extract",),
    "exports.convert": ("convert",),
    "featurizing.features": ("Features",),
    "featurizing.vectorizer": ("Vectorizer",),  # not in `__all__`, so that `import *` works without scikit-learn
    "probing.probe": ("probe",),
    "probing.results": (
        "CodeLength",
        "Conditional",
        "Control",
        "LayerProbe",
        "LayerStructure",
        "Probe",
        "Sizes",
        "StructuralProbe",
    ),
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
