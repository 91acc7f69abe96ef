"""Measure the best that the hardware can do: matrix products, copies from a GPU, and writes to the disk."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from layertap_engine.backends.native.backend import NativeBackend
from layertap_engine.backends.native.tuning import sample_products
from layertap_engine.backends.onnx.backend import open_session
from layertap_kernels.tiles import register_rate, usable_tiles

_ROWS, _INPUTS, _OUTPUTS = 512, 768, 3072
"""The shape of BERT-base's largest matrix product, for a batch of 512 tokens."""
_GPU_MATRIX_SIDE = 8192
_GPU_COPY_BYTES = 256 << 20


class CpuRates:
    """Measures the processor's float32 matrix products, which no float32 back end can outrun.

    Each thread runs one product at a time, with weights that are already packed.
    """

    def __init__(self, threads: int) -> None:
        rng = np.random.default_rng(0)
        weight = numpy_helper.from_array(rng.standard_normal((_INPUTS, _OUTPUTS), np.float32), "w")
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
        graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "gemm", [x], [y], [weight])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        self._session = open_session(model.SerializeToString())
        self._x = rng.standard_normal((_ROWS, _INPUTS), np.float32)
        self._threads = threads

    def rate(self, seconds: float) -> float:
        """Return the floating-point operations a second of all threads together."""
        with ThreadPoolExecutor(self._threads) as pool:
            return sum(pool.map(self._thread_rate, [seconds] * self._threads))

    def _thread_rate(self, seconds: float) -> float:
        self._session.run(None, {"x": self._x})
        start = time.perf_counter()
        products, elapsed = 0, 0.0
        while elapsed < seconds:
            self._session.run(None, {"x": self._x})
            products += 1
            elapsed = time.perf_counter() - start
        return 2 * _ROWS * _INPUTS * _OUTPUTS * products / elapsed


def int16_rates(backend: NativeBackend, seconds: float) -> tuple[float, float]:
    """Return one core's int16 operations a second: in the native back end's product, and at its peak.

    The peak is the most that any tile reaches when its operands are already in registers.
    """
    rounds = 5
    run = sample_products(backend.weights.network)
    each = seconds / (rounds * (1 + len(usable_tiles())))
    products, peaks = [], []
    for _ in range(rounds):
        start, operations = time.perf_counter(), 0
        while time.perf_counter() - start < each:
            operations += run(backend.variant)
        products.append(operations / (time.perf_counter() - start))
        peaks.append(max(register_rate(tile, each) for tile in usable_tiles()))
    return statistics.median(products), statistics.median(peaks)


class GpuRates:
    """Measures a GPU's matrix products, in float16 if `half` is set, and its copies to the host."""

    def __init__(self, gpu: int, *, half: bool) -> None:
        import torch

        self._wait = partial(torch.cuda.synchronize, gpu)
        dtype = torch.float16 if half else torch.float32
        self._x = torch.randn(_GPU_MATRIX_SIDE, _GPU_MATRIX_SIDE, device=f"cuda:{gpu}", dtype=dtype)
        self._source = torch.empty(_GPU_COPY_BYTES, dtype=torch.uint8, device=f"cuda:{gpu}")
        self._target = torch.empty(_GPU_COPY_BYTES, dtype=torch.uint8, pin_memory=True)

    def rate(self, seconds: float) -> float:
        """Return the floating-point operations a second."""
        return 2 * _GPU_MATRIX_SIDE**3 * self._calls_per_second(lambda: self._x @ self._x, seconds)

    def copy_rate(self, seconds: float) -> float:
        """Return the bytes a second that are copied into pinned memory."""
        return _GPU_COPY_BYTES * self._calls_per_second(
            lambda: self._target.copy_(self._source, non_blocking=True), seconds
        )

    def _calls_per_second(self, call: Callable[[], Any], seconds: float) -> float:
        call()
        self._wait()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            for _ in range(4):
                call()
            self._wait()
            calls += 4
        return calls / (time.perf_counter() - start)


def disk_rate(threads: int, seconds: float) -> float:
    """Return the bytes a second when each thread writes and syncs one file after another in the temporary folder."""
    data = np.random.default_rng(0).bytes(32 << 20)
    start = time.perf_counter()

    def write(_: int) -> int:
        written = 0
        while not written or time.perf_counter() - start < seconds:
            with tempfile.TemporaryFile(buffering=0) as file:
                written += sum(file.write(data) for _ in range(4))
                os.fsync(file.fileno())
        return written

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(write, range(threads))) / (time.perf_counter() - start)
