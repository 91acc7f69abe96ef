"""On a machine's first run, compile half of the native back end's kernels in a second process.

Numba compiles on one core, and that is the longest step of first use. The two processes meet only in the cache of
compiled code. So if the second is late or fails, the first compiles what is missing, as it would have anyway.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from layertap_kernels.arrays import read_only
from layertap_kernels.attention import Heads, attend
from layertap_kernels.block_sums import block_sums
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.half import narrow
from layertap_kernels.jit import has_compiled
from layertap_kernels.moments import Moments
from layertap_kernels.norm import normalise
from layertap_kernels.pooling import pool
from layertap_kernels.product import Variant, multiply, pack_weights
from layertap_kernels.tiles import usable_tiles
from .processes import ProcessPool, can_start_processes


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Let another process compile kernels for as long as this block lasts, unless they have been compiled before."""
    if has_compiled(attend.__module__) or not can_start_processes():
        yield
        return
    with ThreadPoolExecutor(1) as waiter, closing(ProcessPool(None, 1)) as process:
        waiter.submit(process.call, compile_later_kernels, None)
        yield


def compile_later_kernels(_worker: None = None, _argument: None = None) -> list[None]:
    """Call the kernels that a run needs last, in the order that it needs them, with arrays of the same types."""
    x, tile, spans = np.ones((2, 64), np.float32), usable_tiles()[0], np.arange(2)
    weight, bias, out = np.ones((64, 64), np.float32), np.ones(64, np.float32), np.empty_like(x)
    normalise(x, bias, bias, 64, 1e-5, out)
    multiply_floats(tile, x, weight, bias, out)
    query, key, value = np.split(np.tile(x, 3), 3, axis=1)
    attend(query, key, value, np.array([0, 2]), Heads(1, 1, 64, 1.0, 2, 2), None, out)
    pool(x, spans, spans + 1)
    multiply(Variant(tile, 36), x, pack_weights(weight, fine=True), read_only(bias), out)
    Moments.of(x)
    narrow(x, x.astype(np.float16), spans)
    block_sums(memoryview(bytes(8)))
    return []
