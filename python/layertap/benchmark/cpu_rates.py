"""Measure a processor's matrix products: in float32, which no float32 engine can pass, and in int16."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from layertap_engine.backends.native.backend import NativeBackend
from layertap_engine.backends.native.tuning import sample_products
from layertap_engine.backends.onnx.backend import open_session
from layertap_kernels.assembler import register_rate, usable_tiles

_ROWS, _INPUTS, _OUTPUTS = 512, 768, 3072


class CpuRates:
    """One product at a time on each thread, with packed weights, in the shape of BERT-base's largest."""

    def __init__(self, threads: int) -> None:
        generator = np.random.default_rng(0)
        weight = numpy_helper.from_array(generator.standard_normal((_INPUTS, _OUTPUTS), np.float32), "w")
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
        graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "gemm", [x], [y], [weight])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        self._session = open_session(model.SerializeToString())
        self._x = generator.standard_normal((_ROWS, _INPUTS), np.float32)
        self._threads = threads

    def rate(self, seconds: float) -> float:
        """Floating-point operations a second, over all threads."""
        with ThreadPoolExecutor(self._threads) as pool:
            return sum(pool.map(self._thread_rate, [seconds] * self._threads))

    def _thread_rate(self, seconds: float) -> float:
        self._session.run(None, {"x": self._x})
        start, products, elapsed = time.perf_counter(), 0, 0.0
        while elapsed < seconds:
            self._session.run(None, {"x": self._x})
            products, elapsed = products + 1, time.perf_counter() - start
        return 2 * _ROWS * _INPUTS * _OUTPUTS * products / elapsed


def int16_rates(backend: NativeBackend, seconds: float) -> tuple[float, float]:
    """On one core: the native product's operations a second, and the most that any tile reaches in registers."""
    run, each = sample_products(backend.weights.network), seconds / (5 * (1 + len(usable_tiles())))
    products, peaks = [], []
    for _ in range(5):
        start, operations = time.perf_counter(), 0
        while time.perf_counter() - start < each:
            operations += run(backend.variant)
        products.append(operations / (time.perf_counter() - start))
        peaks.append(max(register_rate(tile, each) for tile in usable_tiles()))
    return statistics.median(products), statistics.median(peaks)
