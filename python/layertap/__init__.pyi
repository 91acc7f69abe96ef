from .analysis.anisotropy import Dimension as Dimension, LayerAnisotropy as LayerAnisotropy
from .analysis.results import CodeLength as CodeLength, Sizes as Sizes
from .benchmark.bench import Bench as Bench, Workload as Workload, bench as bench
from .caching import Cache as Cache, CacheEntry as CacheEntry, cache as cache
from .errors import InputError as InputError, LayertapError as LayertapError
from .exports.convert import convert as convert
from .exports.onnx import export_onnx as export_onnx
from .features.features import Features as Features
from .reporting.report import report as report
from .running.encoder import Encoder as Encoder
from .running.extract import extract as extract
from .running.vectorizer import Vectorizer as Vectorizer
from .stores.info import Audit as Audit, Counts as Counts, Info as Info, info as info
from .stores.label import Labelled as Labelled, label as label
from .stores.store import Batch as Batch, Statistics as Statistics, Store as Store, open as open
from .studies.attention.attention import attention as attention
from .studies.attention.results import (
    Attention as Attention,
    Head as Head,
    HeadSimilarity as HeadSimilarity,
    ModelAttention as ModelAttention,
)
from .studies.finetune.finetune import finetune as finetune
from .studies.finetune.results import Epoch as Epoch, FileScores as FileScores, Finetuned as Finetuned
from .studies.geometry.compare import compare as compare
from .studies.geometry.geometry import geometry as geometry
from .studies.geometry.results import (
    Comparison as Comparison,
    Coverage as Coverage,
    Geometry as Geometry,
    LayerComparison as LayerComparison,
    LayerGeometry as LayerGeometry,
    WordCosine as WordCosine,
)
from .studies.position.position import position as position
from .studies.position.results import (
    Detection as Detection,
    LayerDetection as LayerDetection,
    LayerPosition as LayerPosition,
    Overlap as Overlap,
    PositionEmbeddings as PositionEmbeddings,
    PositionProbe as PositionProbe,
    PositionTable as PositionTable,
    Reordering as Reordering,
)
from .studies.probe.probe import probe as probe
from .studies.probe.results import (
    ByTarget as ByTarget,
    Conditional as Conditional,
    Control as Control,
    LayerProbe as LayerProbe,
    LayerRegression as LayerRegression,
    LayerStructure as LayerStructure,
    Probe as Probe,
    Probes as Probes,
    Regression as Regression,
    RegressionControl as RegressionControl,
    RegressionScores as RegressionScores,
    Spread as Spread,
    StructuralProbe as StructuralProbe,
)
from .studies.search.results import Hit as Hit, LayerSearch as LayerSearch, Search as Search
from .studies.search.search import search as search
from .studies.senses.results import (
    Change as Change,
    Group as Group,
    LayerSenses as LayerSenses,
    Occurrence as Occurrence,
    OneCluster as OneCluster,
    Sense as Sense,
    Senses as Senses,
)
from .studies.senses.senses import senses as senses
from .studies.stats.stats import Stats as Stats, stats as stats
from .version import __version__ as __version__
