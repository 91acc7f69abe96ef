"""Every layer of a transformer, one row per word, in Arrow or Parquet.

`__init__.pyi` lists the public names. Each is imported on first use, so that `layertap --help` is quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")  # `import *` must not replace the importer's own
