"""Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

`__init__.pyi` lists the public names. Each is imported on first use, so that `layertap --help` is quick.
"""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")  # `import *` must not replace the importer's own

# Pickles name their classes' modules. These held the first release's results and its `Vectorizer`.
_STUDIES = "attending", "finetuning", "meanings", "measuring", "ordering", "probing"
_MOVED = "anisotropy", "overview", "throughput", "featurizing", "featurizing.vectorizer", *_STUDIES
_MOVED += tuple(f"{study}.results" for study in _STUDIES)
sys.modules.update({f"{__name__}.{old}": sys.modules[__name__] for old in _MOVED})
