"""Measure how far a back end strays from float32 on the CPU, on a built-in sample."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from layertap_engine.config.options import Options
from layertap_engine.config.taps import Tap, taps_of
from layertap_engine.corpus.sample import sample_texts
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.system.publish import publish_text, publishing
from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.moments import Moments
from layertap_kernels.pooling import pool
from layertap_kernels.ragged import places
from .cache import cached_file, model_key, variant_key
from .device import DeviceBackend
from .native.backend import NativeBackend
from .native.weights import NativeWeights
from .onnx.backend import OnnxBackend
from .protocol import Backend

FAST_LIMIT, EXACT_LIMIT = 2e-3, 1e-5
_FLOAT16_ERROR = 2.1e-4  # what rounding to 11 bits adds, in the root mean square


def native_errors(model: Model, options: Options, weights: NativeWeights, threads: int) -> list[float]:
    """Each tap's relative error, once stored as float16. Integer sums are exact, so it is measured only once."""
    taps = _in_every_layer(model, options)

    def write(path: Path) -> None:
        log.info("Checking the native back end against float32 for %s. This happens once.", model.card.name)
        batch = _sample(model)
        backends: list[Backend] = [OnnxBackend(model, taps, maximum=False), NativeBackend(weights, taps, maximum=False)]
        with ThreadPoolExecutor(threads) as workers:
            expected, found = workers.map(lambda backend: backend.run(batch), backends)
        publish_text(path, json.dumps(np.hypot(_errors(found, expected, batch), _FLOAT16_ERROR).tolist()))

    name = f"native/{model_key(model)}/error-{variant_key(model.network, taps)}.json"
    errors = json.loads(cached_file(name, write).read_text())
    return [errors[taps.index(tap)] for tap in options.taps]


def by_layer(errors: Sequence[float], options: Options) -> tuple[float, ...]:
    """From each tap's error: the worst in each layer."""
    paired = list(zip(options.taps, errors, strict=True))
    return tuple(max(error for tap, error in paired if tap.layer == layer) for layer in options.layers)


def device_errors(model: Model, options: Options, backend: DeviceBackend) -> tuple[float, ...]:
    """For each of the layers. It covers the device's pooling and statistics too.

    It is measured on every start, since a driver or a library may have changed.
    """
    tokens = _sample(model)
    longer = np.append(tokens.starts[1:] == tokens.stops[:-1], False) & (np.arange(len(tokens.starts)) % 8 == 7)
    batch = PackedBatch(
        tokens.ids, tokens.positions, tokens.segments, tokens.offsets, tokens.starts, tokens.stops + longer
    )
    reference, spans = _reference(model, options, tokens), np.arange(len(longer))
    expected = [pool(states, spans, spans + 1 + longer, maximum=options.pool == "max") for states in reference]
    found = backend.run(batch)
    errors = _errors(found, expected, batch)
    if finished := backend.finish(batch, np.ones(len(spans), bool)):
        for layer, (values, moments) in enumerate(zip(found, finished.moments, strict=True)):
            true = Moments.of(values)
            pairs = [(moments.deviations, true.deviations), (moments.unit_squares, true.unit_squares)]
            if finished.vectors:
                pairs.append((finished.vectors[layer].astype(np.float64), values.astype(np.float64)))
            if not all(np.linalg.norm(ours - theirs) <= FAST_LIMIT * np.linalg.norm(theirs) for ours, theirs in pairs):
                errors[layer] = np.inf
    return by_layer(np.hypot(errors, _FLOAT16_ERROR * (options.precision == "fast")).tolist(), options)


def _sample(model: Model) -> PackedBatch:
    """With a span for every ordinary token."""
    tokens = model.tokenizer(sample_texts(), special=True).truncated(model.network.max_length)
    rows = np.flatnonzero(~tokens.special)
    return PackedBatch(tokens.ids, places(tokens.lengths), tokens.types, tokens.offsets, rows, rows + 1)


def _in_every_layer(model: Model, options: Options) -> tuple[Tap, ...]:
    """So that one cached measurement serves every choice of layers."""
    return taps_of(range(model.network.depth + 1), options.sites)


def _reference(model: Model, options: Options, batch: PackedBatch) -> list[Floats]:
    """For each tap, from the CPU."""
    taps = _in_every_layer(model, options)

    def write(path: Path) -> None:
        states = OnnxBackend(model, taps, maximum=False).run(batch)
        with publishing(path) as draft, draft.open("wb") as file:
            np.savez(file, *states)

    name = f"reference/{model_key(model)}/states-{variant_key(model.network, taps)}.npz"
    with np.load(cached_file(name, write)) as states:
        return [states[f"arr_{taps.index(tap)}"] for tap in options.taps]


def _errors(found: Sequence[Floats], expected: Sequence[Floats], batch: PackedBatch) -> Doubles:
    errors = np.zeros(len(expected))
    for tap, (ours, true) in enumerate(zip(found, expected, strict=True)):
        # GPT-2's first token has values so large that they would hide the error in all the others.
        for chosen in (slice(None), batch.positions[batch.starts] > 0):
            exact = true[chosen].astype(np.float64)
            with np.errstate(all="ignore"):
                errors[tap] = np.maximum(errors[tap], np.linalg.norm(ours[chosen] - exact) / np.linalg.norm(exact))
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
