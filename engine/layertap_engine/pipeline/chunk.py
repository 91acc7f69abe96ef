"""A chunk is a run of rows that is sorted, computed and written together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from layertap_engine.backends.protocol import Finisher
from layertap_engine.config.choices import Pool
from layertap_engine.store.summary import Summary
from layertap_engine.store.tables import to_column
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.batch import Job
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.half import narrow
from layertap_kernels.moments import Moments
from .extractor import Extractor
from .layout import Layout


@dataclass(frozen=True)
class JobResult:
    """What a job leaves to be done in order."""

    summary: Summary
    """Of the rows that it finished."""
    piece_rows: Ints
    piece_tokens: Ints
    pieces: list[Floats]
    """For each layer, the pooled pieces of rows that go on in another window."""


class Chunk:
    def __init__(self, extractor: Extractor, layout: Layout) -> None:
        self._extractor, self._table, self._counts = extractor, layout.table, Counter(layout.counts)
        self.jobs = layout.jobs
        stored = {} if extractor.options.no_vectors else extractor.columns
        self._vectors = {name: np.zeros((len(self), width), extractor.options.dtype) for name, width in stored.items()}

    def __len__(self) -> int:
        return len(self._table)

    def run(self, job: Job) -> JobResult:
        """Jobs fill different rows, so any number may run at once."""
        backend, rows, partial = self._extractor.backend, job.rows[job.whole], ~job.whole
        in_order = np.flatnonzero(job.whole)[np.argsort(rows, kind="stable")]
        if isinstance(backend, Finisher) and len(rows) and (finished := backend.finish(job.batch, in_order)):
            for name, vectors in zip(self._vectors, finished.vectors, strict=True):
                if len(rows) == len(self):  # they are written from where the device left them
                    self._vectors[name] = vectors
                else:
                    self._vectors[name][job.rows[in_order]] = vectors
            summary = Summary(dict(zip(self._extractor.columns, finished.moments, strict=True)))
            pieces = finished.pieces
        else:
            pooled = backend.run(job.batch)
            summary = self._keep(rows, [layer[job.whole] for layer in pooled] if partial.any() else pooled)
            pieces = [layer[partial] for layer in pooled]
        return JobResult(summary, job.rows[partial], (job.batch.stops - job.batch.starts)[partial], pieces)

    def finish(self, outcomes: Sequence[JobResult]) -> tuple[pa.RecordBatch, Summary]:
        summary = Summary.empty(self._extractor.columns)
        summary.counts = self._counts
        for outcome in outcomes:
            summary.add(outcome.summary)
        if any(len(outcome.piece_rows) for outcome in outcomes):
            summary.add(self._keep(*_join_pieces(outcomes, self._extractor.options.pool)))
        table = self._table
        for name, vectors in self._vectors.items():
            column = to_column(vectors)
            table = table.append_column(pa.field(name, column.type, nullable=False), column)
        return table, summary

    def _keep(self, rows: Ints, layers: list[Floats]) -> Summary:
        """Measure finished rows while they are float32, and put them in their places."""
        if not len(rows):
            return Summary({})
        moments = {}
        for name, values in zip(self._extractor.columns, layers, strict=True):
            moments[name] = Moments.of(values)
            if not np.isfinite(moments[name].norm_sum):
                record = self._record(rows, ~np.isfinite(values))
                half = self._extractor.choice.gpus and self._extractor.choice.error
                remedy = "It may overflow float16: use --precision exact." if half else "Check its weights."
                raise InputError(f"The model gives NaN or infinity in {name} for record {record}. {remedy}")
            if self._vectors and not narrow(values, self._vectors[name], rows):
                record = self._record(rows, ~np.isfinite(self._vectors[name][rows]))
                raise InputError(
                    f"{name} reaches {np.abs(values).max():.3g} in record {record}, and float16 ends at 65504. "
                    "Extract with --dtype float32 --overwrite."
                )
        return Summary(moments)

    def _record(self, rows: Ints, faults: Bools) -> int:
        return int(self._table["record"][rows[faults.any(axis=1)].min()].as_py())


def _join_pieces(outcomes: Sequence[JobResult], pool: Pool) -> tuple[Ints, list[Floats]]:
    piece_rows = np.concatenate([outcome.piece_rows for outcome in outcomes])
    order = np.argsort(piece_rows, kind="stable")
    layers = (np.concatenate(layer)[order] for layer in zip(*(outcome.pieces for outcome in outcomes), strict=True))
    if pool == "endpoints":
        return piece_rows[order][::2] // 2, [pieces.reshape(len(pieces) // 2, -1) for pieces in layers]
    rows, firsts = np.unique(piece_rows[order], return_index=True)
    weights = np.concatenate([outcome.piece_tokens for outcome in outcomes])[order, None].astype(np.float64)
    joined = []
    for pieces in layers:
        if pool == "max":
            joined.append(np.maximum.reduceat(pieces, firsts))
        else:
            mean = np.add.reduceat(pieces * weights, firsts) / np.add.reduceat(weights, firsts)
            joined.append(mean.astype(np.float32))
    return rows, joined
