"""Measure how far a back end strays from float32, on the rows that a run would store of the built-in sample."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from layertap_engine.config.options import Options
from layertap_engine.corpus.block import blocks_of
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.sample import checking_texts
from layertap_engine.models.model import Model
from layertap_engine.system.publish import publishing
from layertap_engine.tokenize.batch import PackedBatch
from layertap_engine.tokenize.jobs import pack_jobs
from layertap_engine.tokenize.rows import lay_out_rows
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of, places, ranges
from .cache import cached_file, entry_for, key_of
from .device import DeviceBackend
from .onnx.backend import OnnxBackend

FAST_LIMIT, EXACT_LIMIT = 2e-3, 1e-5
FLOAT16_ERROR = 2.1e-4  # what rounding to 11 bits adds, in the root mean square
_LONG_TOKENS = 640

Vectors = list[list[Floats]]
"""By batch, and then by tap."""


class Sample:
    def __init__(self, model: Model, options: Options, *, with_long: bool = False) -> None:
        """It is measured in every layer, so that one cached measurement serves every choice of layers.

        A GPU has other kernels for long inputs, so its sample is `with_long` ones.
        """
        self._with_long = with_long
        layers = options.layers if options.is_scoring else tuple(range(model.network.depth + 1))
        unit = "word" if options.spans else options.unit
        long = "window" if options.long == "error" else options.long
        same: dict[str, Any] = {"precision": "fast", "dtype": "float16", "no_vectors": False, "spans": None}
        same |= {"score": options.score if options.is_scoring else None, "boundary": "none", "control_tokens": "text"}
        same |= {"spacing": "spaces", "prompt": None, "frame": None, "truncation_side": "right", "conventions": 1}
        self._options = msgspec.structs.replace(options, layers=layers, unit=unit, long=long, **same)
        self._model, self.taps, self.maximum = model, self._options.taps, options.pool == "max"
        self.key = key_of(self._options, with_long)
        self.chosen = [self.taps.index(tap) for tap in options.taps]
        """Those of its `taps` that the run stores."""

    @cached_property
    def batches(self) -> list[PackedBatch]:
        """Two, which can run side by side, and perhaps one of long inputs."""
        batches, tokenizer = [], self._model.tokenizer.following(self._options)
        for half in (0, 1):
            records = (Record(text, number=number) for number, text in enumerate(checking_texts()[half::2]))
            for block in blocks_of(records, self._options.word_rule):
                rows = lay_out_rows(block, tokenizer, self._options)
                batches += [job.batch for job in pack_jobs(rows, slice(0, len(rows.table)), 1 << 30)]
        if self._with_long:
            batches.append(self._long_batch(batches[0]))
        return list(map(self._guessing, batches)) if self._options.mask or self._options.is_scoring else batches

    def _long_batch(self, short: PackedBatch) -> PackedBatch:
        """Two inputs, made of the tokens of the `short` ones. Every fourth token is a row."""
        longest = min(self._options.max_length, _LONG_TOKENS)
        lengths = np.array([longest, max(1, longest // 3)])
        ids, rows = np.resize(short.ids, lengths.sum()), np.arange(1, lengths.sum() - 1, 4)
        return PackedBatch(ids, places(lengths), 0 * ids, offsets_of(lengths), rows, rows + 1)

    def _guessing(self, batch: PackedBatch) -> PackedBatch:
        """A copy for each masked row would take too long, so every fifth is masked in one."""
        if self._options.score == "surprisal":
            return replace(batch, targets=batch.ids.take(batch.stops, mode="clip"))
        starts, stops, ids = batch.starts[2::5], batch.stops[2::5], batch.ids.copy()
        ids[ranges(starts, stops - starts)] = self._model.tokenizer.id_of("mask") or 0
        targets = batch.ids[starts] if self._options.is_scoring else None
        return replace(batch, ids=ids, starts=starts, stops=stops, targets=targets)


def errors_of(found: Vectors, expected: Vectors, batches: Sequence[PackedBatch]) -> Doubles:
    """Each tap's relative error. GPT-2's first token is large enough to hide the others, so they count apart."""
    later = np.concatenate([batch.positions[batch.starts] > 0 for batch in batches])
    errors = []
    for ours, true in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        with np.errstate(all="ignore"):
            exact = np.concatenate(true, dtype=np.float64)
            wrong, size = np.square(np.concatenate(ours) - exact).sum(axis=1), np.square(exact).sum(axis=1)
            errors.append(np.max([wrong[rows].sum() / (size[rows].sum() or 1) for rows in (slice(None), later)]))
    return np.nan_to_num(np.sqrt(errors), nan=np.inf, posinf=np.inf)


def by_layer(errors: Iterable[float], options: Options) -> tuple[float, ...]:
    """From each tap's error: the worst in each layer, once stored."""
    paired = list(zip(options.taps, errors, strict=True))
    worst = (max(error for tap, error in paired if tap.layer == layer) for layer in options.layers)
    halved = (options.precision, options.dtype) == ("fast", "float16")
    return tuple(math.hypot(error, FLOAT16_ERROR * halved) for error in worst)


def device_errors(model: Model, options: Options, backend: DeviceBackend) -> tuple[float, ...]:
    """For each of the layers. It covers the device's pooling and statistics too.

    It is measured on every start, since a driver or a library may have changed.
    """
    sample = Sample(model, options, with_long=True)
    found, expected = list(map(backend.run, sample.batches)), _reference(model, sample)
    short, long = (errors_of(found[own], expected[own], sample.batches[own]) for own in (slice(-1), slice(-1, None)))
    errors = np.maximum(short, long)
    batch = sample.batches[0]
    if not options.is_scoring and (finished := backend.finish(batch, np.arange(len(batch.starts)))):
        for tap, (values, moments) in enumerate(zip(found[0], finished.moments, strict=True)):
            true = Moments.of(values)
            room = 1e-4 * len(values) * true.mean**2  # every row may be the same, as [CLS] is in layer 0
            pairs = [(moments.deviations + room, true.deviations + room), (moments.unit_squares, true.unit_squares)]
            if finished.vectors:
                pairs.append((finished.vectors[tap].astype(np.float64), values.astype(np.float64)))
            if not all(np.linalg.norm(ours - theirs) <= FAST_LIMIT * np.linalg.norm(theirs) for ours, theirs in pairs):
                errors[tap] = np.inf
    return by_layer(errors, options)


def _reference(model: Model, sample: Sample) -> Vectors:
    """From ONNX Runtime on the CPU."""

    def write(path: Path) -> None:
        backend = OnnxBackend(model, sample.taps, maximum=sample.maximum)
        with publishing(path) as draft, draft.open("wb") as file:
            np.savez(file, *(vectors for batch in sample.batches for vectors in backend.run(batch)))

    with np.load(cached_file(f"{entry_for(model, 'reference')}/{sample.key}.npz", write)) as saved:
        firsts = range(0, len(saved), len(sample.taps))
        return [[saved[f"arr_{first + tap}"] for tap in sample.chosen] for first in firsts]
