"""On a machine's first run, compile half of the native back end's kernels in a second process.

Numba compiles on one core, and that is the longest step of first use. The two processes meet only in the cache of
compiled code. So if the second is late or fails, the first compiles what is missing, as it would have anyway.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from layertap_kernels.attention import Heads, attend
from layertap_kernels.block_sums import block_sums
from layertap_kernels.float_product import multiply_floats
from layertap_kernels.jit import has_compiled
from layertap_kernels.norm import normalise
from layertap_kernels.pooling import SUM_ROWS, finish_rows, pool_rows
from layertap_kernels.product import Variant, multiply, pack_weights
from layertap_kernels.program import Program, Rows
from layertap_kernels.rows import copy_rows, embed, measure_lengths
from layertap_kernels.tiles import usable_tiles
from .processes import ProcessPool, can_start_processes

Compilation = Callable[[None, None], list[None]]


@contextmanager
def compiling_ahead(task: Compilation) -> Iterator[None]:
    """Let another process compile kernels for as long as this block lasts, unless they have been compiled before."""
    if has_compiled(attend.__module__) or not can_start_processes():
        yield
        return
    with ThreadPoolExecutor(1) as waiter, closing(ProcessPool(None, 1)) as process:
        waiter.submit(process.call, task, None)
        yield


def compile_products(_worker: None = None, _argument: None = None) -> list[None]:
    """Compile the int16 products, while this process runs a model in float32."""
    program, x, weight = Program(), Rows().buffer(64), np.ones((64, 64), np.float32)
    for fine in (False, True):
        multiply(program, Variant(usable_tiles()[0], 36), x, pack_weights(weight, fine=fine), weight[0], x)
    return []


def compile_later_kernels(_worker: None = None, _argument: None = None) -> list[None]:
    """Compile the forward pass's kernels, by recording a step of each. A run gets to the first of these last."""
    program, rows, tile = Program(), Rows(), usable_tiles()[0]
    x, numbers, weight = rows.buffer(64), rows.given(np.int64), np.ones((64, 64), np.float32)
    attend(program, x, x, x, numbers, 2, Heads(1, 1, 64, 1.0, 2, 2), None, x)
    multiply_floats(program, tile, x, weight, weight[0], x)
    finish_rows(program, x, numbers, numbers, False, rows.given(np.float64, SUM_ROWS, 64), None)
    pool_rows(program, x, numbers, numbers, False, x)
    normalise(program, x, weight[0], weight[0], 64, 1e-5, x, centred=True)
    embed(program, weight, numbers, x, added=False)
    measure_lengths(program, x, rows.given(np.float32))
    copy_rows(program, x, x, sources=numbers)
    multiply(program, Variant(tile, 36), x, pack_weights(weight, fine=True), weight[0], x)
    block_sums(memoryview(bytes(8)))
    return []
