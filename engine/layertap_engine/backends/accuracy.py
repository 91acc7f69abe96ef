"""The accuracy check: run a built-in sample, and measure how far a back end's vectors are from those of float32.

The error of a tap is relative: the norm of the differences over the norm of the true vectors. It is measured on the
same kind of rows that the run will store.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from layertap_engine.config.layers import SCORE, Tap
from layertap_engine.config.options import Options
from layertap_engine.corpus.block import block_of
from layertap_engine.corpus.record import Record
from layertap_engine.corpus.sample import checking_texts
from layertap_engine.models.model import Model
from layertap_engine.models.network import SCORE_COLUMNS
from layertap_engine.system.files import publishing
from layertap_engine.tokenize.batch import PackedBatch
from layertap_engine.tokenize.row_batches import pack_rows
from layertap_engine.tokenize.rows import lay_out_rows
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of, places, ranges
from .cache import cached_file, entry_for, key_of
from .device import DeviceBackend
from .onnx.backend import OnnxBackend
from .protocol import Finished
from .risk import Specials

FAST_LIMIT, EXACT_LIMIT = 2e-3, 1e-5
"""The largest errors that `--precision fast` and `--precision exact` allow in a layer."""
ROW_LIMIT = 1e-2
"""The largest error that `--precision fast` allows in a single row."""
SCORE_LIMIT = 0.1
"""The largest error that it allows in a token's score, in bits."""
FLOAT16_ERROR = 2.1e-4
"""The root mean square of the error that storing in float16, with its 11 bits, adds."""
_LONG_TOKENS = 640

Vectors = list[list[Floats]]
"""Pooled vectors, indexed by batch and then by tap."""


class Sample:
    """The built-in texts as batches, with the kind of rows that a run with these options would store.

    Every layer is tapped, so that one cached measurement serves every choice of layers. A GPU has other kernels for
    long inputs, so its sample also has a batch of those (`with_long`).
    """

    def __init__(self, model: Model, options: Options, *, with_long: bool = False) -> None:
        self._model, self._with_long = model, with_long
        # Options that hardly affect the error get fixed values, so that runs which differ in them share a measurement.
        self._options = msgspec.structs.replace(
            options,
            layers=options.layers if options.is_scoring else tuple(range(model.network.depth + 1)),
            unit="word" if options.unit in ("span", "turn") else options.unit,
            long="window" if options.long == "error" else options.long,
            score=options.score if options.is_scoring else None,
            precision="fast",
            dtype="float16",
            no_vectors=False,
            spans=None,
            boundary="none",
            control_tokens="text",
            spacing="spaces",
            prompt=None,
            context=None,
            frame=None,
            truncation_side="right",
            conventions=1,
            lens=options.lens and options.is_scoring,
        )
        self.taps = self._options.taps
        self.maximum = options.pool == "max"
        self.key = key_of(self._options, with_long)
        self.stored = [self.taps.index(tap) for tap in options.taps]
        """The indices in `taps` of the taps that the run stores."""

    @cached_property
    def specials(self) -> Specials:
        if self._options.special == "none":
            return Specials(0, 0, have_rows=False)
        tokenizer = self._model.tokenizer.following(self._options)
        before, have_rows = len(tokenizer.lead), self._options.special == "keep" or self._options.pool == "cls"
        if self._options.score == "surprisal":  # its inputs are cut off after their last scored token
            return Specials(before, 0, have_rows)
        return Specials(before, tokenizer.special_count(paired=False) - before, have_rows)

    @cached_property
    def batches(self) -> list[PackedBatch]:
        """Two batches, which can run side by side, and then the batch of long inputs if there is one."""
        tokenizer = self._model.tokenizer.following(self._options)
        batches = []
        for half in (0, 1):
            texts = checking_texts(self._model.card.family)[half::2]
            records = [Record(text, number=number) for number, text in enumerate(texts)]
            rows = lay_out_rows(block_of(records, self._options.word_rule), tokenizer, self._options)
            batches += [row_batch.batch for row_batch in pack_rows(rows, slice(0, len(rows.table)), 1 << 30)]
        if self._with_long:
            batches.append(self._long_batch(batches[0]))
        if self._options.mask or self._options.is_scoring:
            return list(map(self._with_masks_or_targets, batches))
        return batches

    @cached_property
    def token_batches(self) -> list[PackedBatch]:
        """The two short batches, with a span for each token that can be part of a row. Scores have those already."""
        if self._options.is_scoring:
            return self.batches[:2]
        tokens = [np.flatnonzero(~self.specials.among(batch) | self.specials.have_rows) for batch in self.batches[:2]]
        return [replace(batch, starts=own, stops=own + 1) for batch, own in zip(self.batches, tokens, strict=False)]

    def _long_batch(self, short: PackedBatch) -> PackedBatch:
        """Make two long inputs by repeating the tokens of the `short` ones. Every fourth token is a row."""
        longest = min(self._options.max_length, _LONG_TOKENS)
        lengths = np.array([longest, max(1, longest // 3)])
        ids = np.resize(short.ids, lengths.sum())
        rows = np.arange(1, lengths.sum() - 1, 4)
        return PackedBatch(ids, places(lengths), 0 * ids, offsets_of(lengths), rows, rows + 1)

    def _with_masks_or_targets(self, batch: PackedBatch) -> PackedBatch:
        """Prepare a batch as `--mask` or `--score` would.

        A real run masks each row in its own copy of the input. That would take too long here, so every fifth row is
        masked in a single copy.
        """
        if self._options.score == "surprisal":
            return replace(batch, targets=batch.ids.take(batch.stops, mode="clip"))
        starts, stops, ids = batch.starts[2::5], batch.stops[2::5], batch.ids.copy()
        ids[ranges(starts, stops - starts)] = self._model.tokenizer.id_of("mask") or 0
        targets = batch.ids[starts] if self._options.is_scoring else None
        return replace(batch, ids=ids, starts=starts, stops=stops, targets=targets)


def tap_errors(found: Vectors, expected: Vectors, batches: Sequence[PackedBatch]) -> Doubles:
    """Return each tap's relative error.

    GPT-2's first token is so large that it would hide the others' errors. So the error is measured both with and
    without the rows that start an input, and the larger counts.
    """
    later = np.concatenate([batch.positions[batch.starts] > 0 for batch in batches])
    errors = []
    for ours, true in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        with np.errstate(all="ignore"):
            columns = slice(SCORE_COLUMNS if batches[0].targets is not None else None)  # not the predicted token's id
            exact = np.concatenate(true)[:, columns]
            wrong, size = _squared_norms(np.concatenate(ours)[:, columns] - exact), _squared_norms(exact)
            errors.append(np.max([wrong[rows].sum() / (size[rows].sum() or 1) for rows in (slice(None), later)]))
    return np.nan_to_num(np.sqrt(errors), nan=np.inf, posinf=np.inf)


def rare_row_errors(found: Vectors, expected: Vectors, taps: Sequence[Tap]) -> Doubles:
    """Estimate each tap's error for one row in ten million. A score's error is scaled to have the limit of a row.

    The sample has only about a thousand tokens. So a Pareto tail is fitted to its worst twentieth, by Hill's method.
    It looks so far out in order to weigh a heavy tail, which other kinds of text make heavier still.
    """
    estimates = []
    for tap, ours, true in zip(taps, zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        with np.errstate(all="ignore"):
            exact = np.concatenate(true)
            differences = np.concatenate(ours) - exact
            if tap.site == SCORE:
                errors = np.abs(differences[:, 0]) * (ROW_LIMIT / SCORE_LIMIT)
            else:
                errors = np.sqrt(_squared_norms(differences) / np.maximum(_squared_norms(exact), 1e-60))
            worst = np.maximum(np.sort(errors)[-max(1, len(errors) // 20) :], 1e-12)
            estimates.append(worst[0] * (1e7 / 20) ** np.log(worst / worst[0]).mean())
    return np.nan_to_num(estimates, nan=np.inf, posinf=np.inf)


def _squared_norms(rows: Floats) -> Doubles:
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def layer_errors(errors: Iterable[float], options: Options) -> tuple[float, ...]:
    """Given each tap's error, return the worst in each layer, with the error of float16 storage added."""
    paired = list(zip(options.taps, errors, strict=True))
    worst = (max(error for tap, error in paired if tap.layer == layer) for layer in options.layers)
    storage_error = FLOAT16_ERROR if (options.precision, options.dtype) == ("fast", "float16") else 0
    return tuple(math.hypot(error, storage_error) for error in worst)


class DeviceErrors(NamedTuple):
    layers: tuple[float, ...]
    """Each stored layer's error."""
    rare_row: float
    """The largest of the `rare_row_errors`."""
    recomputed: float
    """The share of the sample's tokens that were computed again."""


def device_errors(model: Model, options: Options, backend: DeviceBackend) -> DeviceErrors:
    """Measure a back end on a GPU.

    A layer's error is infinite if the device gets the statistics or the cast wrong. The result is never cached, since
    a driver or a library may have changed since the last run.
    """
    sample = Sample(model, options, with_long=True)
    found = list(map(backend.run, sample.batches))
    reference = _reference(model, sample)
    expected, expected_tokens = reference[: len(found)], reference[len(found) :]
    tokens, counts = zip(*map(backend.run_and_count, sample.token_batches), strict=True)
    rare_row = rare_row_errors(list(tokens), expected_tokens, options.taps).max()
    recomputed = sum(counts) / sum(len(batch.ids) for batch in sample.token_batches)
    short = tap_errors(found[:-1], expected[:-1], sample.batches[:-1])
    long = tap_errors(found[-1:], expected[-1:], sample.batches[-1:])
    errors = np.maximum(short, long)
    batch = sample.batches[0]
    if not options.is_scoring and (finished := backend.finish(batch, np.arange(len(batch.starts)))):
        for tap, values in enumerate(found[0]):
            if not _is_finished_right(finished, tap, values):
                errors[tap] = np.inf
    return DeviceErrors(layer_errors(errors, options), rare_row, recomputed)


def _is_finished_right(finished: Finished, tap: int, values: Floats) -> bool:
    """Return whether a tap's statistics and stored vectors from the device agree with its pooled `values`."""
    moments, true = finished.moments[tap], Moments.of(values)
    room = 1e-4 * len(values) * true.mean**2  # every row may be the same, as [CLS] is in layer 0
    pairs = [(moments.deviations + room, true.deviations + room), (moments.unit_squares, true.unit_squares)]
    if finished.vectors:
        pairs.append((finished.vectors[tap].astype(np.float64), values.astype(np.float64)))
    return all(np.linalg.norm(ours - theirs) <= FAST_LIMIT * np.linalg.norm(theirs) for ours, theirs in pairs)


def _reference(model: Model, sample: Sample) -> Vectors:
    """Return the sample's float32 vectors for the stored taps, in its batches and then in its token batches.

    ONNX Runtime computes them once, on the CPU.
    """

    def write(path: Path) -> None:
        backend = OnnxBackend(model, sample.taps, maximum=sample.maximum)
        with publishing(path) as draft, draft.open("wb") as file:
            np.savez(
                file, *(vectors for batch in sample.batches + sample.token_batches for vectors in backend.run(batch))
            )

    with np.load(cached_file(f"{entry_for(model, 'reference')}/{sample.key}.npz", write)) as saved:
        firsts = range(0, len(saved), len(sample.taps))
        return [[saved[f"arr_{first + tap}"] for tap in sample.stored] for first in firsts]
