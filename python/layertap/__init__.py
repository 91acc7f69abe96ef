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
    from layertap.finetuning.finetune import finetune
    from layertap.finetuning.results import Epoch, Finetuned
    from layertap.meanings.results import Change, Group, LayerSenses, Occurrence, Sense, Senses
    from layertap.meanings.senses import senses
    from layertap.measuring.compare import compare
    from layertap.measuring.geometry import geometry
    from layertap.measuring.results import Comparison, Coverage, Geometry, LayerComparison, LayerGeometry, WordCosine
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
    from layertap.reporting.report import report
    from layertap.store import Batch, Statistics, Store, open
    from layertap.throughput import Bench, Workload, bench

__all__ = [
    "Batch",
    "Bench",
    "Change",
    "CodeLength",
    "Comparison",
    "Conditional",
    "Control",
    "Counts",
    "Coverage",
    "Dimension",
    "Encoder",
    "Epoch",
    "Features",
    "Finetuned",
    "Geometry",
    "Group",
    "Info",
    "InputError",
    "LayerAnisotropy",
    "LayerComparison",
    "LayerGeometry",
    "LayerProbe",
    "LayerSenses",
    "LayerStructure",
    "LayertapError",
    "Occurrence",
    "Probe",
    "Sense",
    "Senses",
    "Sizes",
    "Statistics",
    "Stats",
    "Store",
    "StructuralProbe",
    "WordCosine",
    "Workload",
    "bench",
    "compare",
    "convert",
    "export_onnx",
    "extract",
    "finetune",
    "geometry",
    "info",
    "open",
    "probe",
    "report",
    "senses",
    "stats",
]

_MODULES = {
    "anisotropy": ("Dimension", "LayerAnisotropy", "Stats", "stats"),
    "encoder": ("Encoder",),
    "exports.convert": ("convert",),
    "extraction": ("extract",),
    "featurizing.features": ("Features",),
    "featurizing.vectorizer": ("Vectorizer",),  # not in `__all__`, so that `import *` works without scikit-learn
    "finetuning.finetune": ("finetune",),
    "finetuning.results": ("Epoch", "Finetuned"),
    "meanings.results": ("Change", "Group", "LayerSenses", "Occurrence", "Sense", "Senses"),
    "meanings.senses": ("senses",),
    "measuring.compare": ("compare",),
    "measuring.geometry": ("geometry",),
    "measuring.results": ("Comparison", "Coverage", "Geometry", "LayerComparison", "LayerGeometry", "WordCosine"),
    "onnx_export": ("export_onnx",),
    "overview": ("Counts", "Info", "info"),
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
    "reporting.report": ("report",),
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
