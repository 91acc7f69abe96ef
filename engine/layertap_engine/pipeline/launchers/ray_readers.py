"""Scan a corpus on Ray. Its stretches travel as bytes, so the workers need not see the input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from layertap_engine.corpus.corpus import Corpus
from layertap_engine.corpus.stretches import Stretch, in_memory, known_size, size_of_stretch
from layertap_engine.pipeline import scan
from layertap_engine.pipeline.scanner import Event, Scanner
from layertap_engine.system.errors import LayertapError, first_line

_MOST_BYTES, _MOST_TASKS = 16 << 20, 32
"""A larger file that cannot be cut is read here, since all its records would come back at once."""
_scanners: dict[Any, Scanner] = {}
"""In a worker, by reference. A tokenizer takes up to a second to load."""


@contextmanager
def ray_readers(ray: Any, cores: int, scanner: Scanner, corpus: Corpus) -> Iterator[scan.Readers]:
    is_large = known_size(corpus.members) >= scan.WORTH_PROCESSES
    task, shared = ray.remote(_scan), [ray.put(scanner)] if is_large else []

    def send(stretch: Stretch) -> Iterable[Event]:
        if not (is_large and 0 < (size_of_stretch(stretch) or 0) <= _MOST_BYTES):
            return scanner.quickly(stretch) or scanner.slowly(stretch)
        try:
            return list(ray.get(task.remote(shared, in_memory(stretch))))
        except ray.exceptions.RayError as error:
            reason = first_line(getattr(error, "cause", None) or error)
            raise LayertapError(f"Ray's workers cannot plan: {reason}. Check that every node has layertap.") from error

    yield scan.Readers(send, min(max(1, cores), _MOST_TASKS))


def _scan(shared: list[Any], stretch: Stretch) -> list[Event]:
    """The reference comes in a list, or Ray would load what it stands for each time."""
    import ray

    if shared[0].hex() not in _scanners:
        _scanners.clear()
        _scanners[shared[0].hex()] = ray.get(shared[0])
    return list(_scanners[shared[0].hex()].elsewhere(stretch))
