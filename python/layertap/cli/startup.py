"""Load the engine quickly. These tricks touch the whole process, so only the command line uses them."""

import gc
import sys
from importlib import import_module


class _HideOptional:
    """pyarrow imports pandas if it can, which takes half a second, and Numba imports SciPy. Neither needs to."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(name)


def load_engine() -> None:
    gc.disable()  # imports make many objects and little garbage
    sys.meta_path.insert(0, finder := _HideOptional())
    try:
        import_module("pyarrow").array([])
        import_module("layertap.running.extract")
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()
        gc.enable()
