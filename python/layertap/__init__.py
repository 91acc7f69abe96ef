"""Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

The names in `__all__`, and `Vectorizer`, are the public interface. Each is imported on first use, so that
`layertap --help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from layertap_engine.errors import InputError, LayertapError

if TYPE_CHECKING:
    from layertap.anisotropy import Dimension, LayerAnisotropy, Stats, stats
    from layertap.attending.attention import attention
    from layertap.attending.results import Attention, Head, HeadSimilarity, ModelAttention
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
    from layertap.ordering.position import position
    from layertap.ordering.results import (
        Detection,
        LayerDetection,
        LayerPosition,
        Overlap,
        PositionEmbeddings,
        PositionProbe,
        PositionTable,
        Reordering,
    )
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
    "Attention",
    "Batch",
    "Bench",
    "Change",
    "CodeLength",
    "Comparison",
    "Conditional",
    "Control",
    "Counts",
    "Coverage",
    "Detection",
    "Dimension",
    "Encoder",
    "Epoch",
    "Features",
    "Finetuned",
    "Geometry",
    "Group",
    "Head",
    "HeadSimilarity",
    "Info",
    "InputError",
    "LayerAnisotropy",
    "LayerComparison",
    "LayerDetection",
    "LayerGeometry",
    "LayerPosition",
    "LayerProbe",
    "LayerSenses",
    "LayerStructure",
    "LayertapError",
    "ModelAttention",
    "Occurrence",
    "Overlap",
    "PositionEmbeddings",
    "PositionProbe",
    "PositionTable",
    "Probe",
    "Reordering",
    "Sense",
    "Senses",
    "Sizes",
    "Statistics",
    "Stats",
    "Store",
    "StructuralProbe",
    "WordCosine",
    "Workload",
    "attention",
    "bench",
    "compare",
    "convert",
    "export_onnx",
    "extract",
    "finetune",
    "geometry",
    "info",
    "open",
    "position",
    "probe",
    "report",
    "senses",
    "stats",
]

_MODULES = {
    "anisotropy": ("Dimension", "LayerAnisotropy", "Stats", "stats"),
    "attending.attention": ("attention",),
    "attending.results": ("Attention", "Head", "HeadSimilarity", "ModelAttention"),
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
    "ordering.position": ("position",),
    "ordering.results": (
        "Detection",
        "LayerDetection",
        "LayerPosition",
        "Overlap",
        "PositionEmbeddings",
        "PositionProbe",
        "PositionTable",
        "Reordering",
    ),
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
