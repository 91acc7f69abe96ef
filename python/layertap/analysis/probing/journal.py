"""Keep the finished trials of a search in the cache, so that it can go on after an interruption."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from layertap.features.gather import blocks
from layertap_engine.system.hardware import processor_name
from layertap_engine.system.publish import publishing
from layertap_kernels.arrays import Ints
from layertap_kernels.cache import cache_root
from .inputs import Bags, ProbeInputs

Trial = TypeVar("Trial")


class Journal:
    """It is named after every feature and label that the search reads, so nothing stale can be taken for its own."""

    def __init__(self, splits: Iterable[tuple[ProbeInputs, Ints]], settings: object) -> None:
        digest = xxhash.xxh3_128(repr((settings, version("layertap"), version("torch"), processor_name())).encode())
        for inputs, labels in splits:
            digest.update(labels.tobytes())
            for block in blocks(len(inputs), inputs.width):
                read: Any = inputs.read(block)
                for array in (read.words, read.offsets) if isinstance(read, Bags) else (read,):
                    digest.update(np.ascontiguousarray(array).data)
        self._stem, self._files = cache_root() / "trials" / digest.hexdigest(), list[Path]()

    def recall(self, number: int, run: Callable[[], Trial]) -> Trial:
        self._files.append(file := self._stem.with_suffix(f".{number}"))
        with suppress(OSError):
            checksum, content = (whole := file.read_bytes())[:16], whole[16:]
            if checksum == xxhash.xxh3_128_digest(content):
                return cast(Trial, pickle.loads(content))
        content = pickle.dumps(trial := run())
        with suppress(OSError):  # without a cache, the search still runs
            file.parent.mkdir(parents=True, exist_ok=True)
            with publishing(file) as draft:
                draft.write_bytes(xxhash.xxh3_128_digest(content) + content)
        return trial

    def discard(self) -> None:
        for file in self._files:
            with suppress(OSError):
                file.unlink()
