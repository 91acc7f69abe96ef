"""Measure the float32 matrix product rate: the speed that no float32 engine can pass."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from layertap_engine.backends.onnx.backend import open_session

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
