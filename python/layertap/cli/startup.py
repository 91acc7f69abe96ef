"""Load the engine quickly. These tricks touch the whole process, so only the command line uses them."""

import gc
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def load_engine() -> None:
    gc.disable()  # imports make many objects and little garbage
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        import_module("pyarrow").array([])  # its first array imports pandas if it can, which takes half a second
        import_module("layertap.extraction")
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()
        gc.enable()
