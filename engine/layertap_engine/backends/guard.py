"""Measure how far the native back end strays from float32, once for each model."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from layertap_engine.backends.backend import Backend
from layertap_engine.backends.cache import cached_file
from layertap_engine.backends.native import NativeBackend
from layertap_engine.backends.native_weights import NativeWeights, cache_key
from layertap_engine.backends.onnx_runtime import OnnxBackend
from layertap_engine.corpus.sample import sample_texts
from layertap_engine.models.model import Model
from layertap_engine.publish import publish_text
from layertap_engine.ragged import places
from layertap_engine.tokenize.batch import Batch
from layertap_kernels.tiles import Variant

_FLOAT16_ERROR = 2.1e-4  # what rounding to 11 bits adds, in the root mean square

log = logging.getLogger("layertap")


def native_errors(model: Model, weights: NativeWeights, variant: Variant, threads: int) -> list[float]:
    """Each layer's relative error over the tokens of a built-in sample, once stored as float16."""

    def write(path: Path) -> None:
        log.info("Checking the native back end against float32 for %s. This happens once.", model.card.name)
        publish_text(path, json.dumps(_measure(model, weights, variant, threads)))

    errors: list[float] = json.loads(cached_file(f"{cache_key(model)}/error.json", write).read_text())
    return errors


def _measure(model: Model, weights: NativeWeights, variant: Variant, threads: int) -> list[float]:
    layers = range(model.network.depth + 1)
    tokens = model.tokenizer(sample_texts(), special=True).truncated(model.network.max_length)
    rows = np.flatnonzero(~tokens.special)
    batch = Batch(tokens.ids, places(tokens.lengths), tokens.types, tokens.offsets, rows, rows + 1)
    backends: list[Backend] = [
        OnnxBackend(model, layers, maximum=False),
        NativeBackend(weights, layers, variant, maximum=False),
    ]
    with ThreadPoolExecutor(threads) as pool:
        expected, found = pool.map(lambda backend: np.array(backend.run(batch), np.float64), backends)
    # GPT-2's first token has values so large that they would hide the error in all the others.
    errors = np.zeros(len(layers))
    for chosen in (slice(None), batch.positions[rows] > 0):
        sizes = (np.linalg.norm(values[:, chosen], axis=(1, 2)) for values in (found - expected, expected))
        with np.errstate(all="ignore"):
            errors = np.maximum(errors, np.divide(*sizes))
    return [float(error) for error in np.hypot(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), _FLOAT16_ERROR)]
