"""A chunk is a run of rows that is sorted, computed and written together."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from layertap_engine.backends.protocol import Finisher
from layertap_engine.config.choices import Pool
from layertap_engine.corpus.block import beside_scores
from layertap_engine.store.summary import Summary
from layertap_engine.store.tables import to_column
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.jobs import Job
from layertap_engine.tokenize.scoring import Scoring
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


Outcome = JobResult | Floats
"""Of a job that computes vectors, or of one that scores."""


class Chunk:
    def __init__(self, extractor: Extractor, layout: Layout) -> None:
        self._extractor, self._table, self._counts = extractor, layout.table, Counter(layout.counts)
        self._scoring, self._jobs = layout.scoring, layout.jobs
        stored = {} if extractor.options.no_vectors else extractor.columns
        self._vectors = {name: np.zeros((len(self), width), extractor.options.dtype) for name, width in stored.items()}

    def __len__(self) -> int:
        return len(self._table)

    @property
    def tasks(self) -> list[tuple[Callable[[], Outcome], int]]:
        """Each with its tokens. They fill different rows, so any number may run at once."""
        scoring = self._scoring.jobs if self._scoring else []
        return [
            (partial(run, job), job.tokens)
            for run, jobs in ((self._run, self._jobs), (self._score, scoring))
            for job in jobs
        ]

    def _score(self, job: Job) -> Outcome:
        return self._extractor.scorer.run(job.batch)[0]

    def _run(self, job: Job) -> Outcome:
        backend, batch, rows, partly = self._extractor.backend, job.batch, job.rows[job.whole], ~job.whole
        in_order = np.flatnonzero(job.whole)[np.argsort(rows, kind="stable")]
        on_device = len(rows) and not (self._extractor.recipe and self._extractor.recipe.steps)
        if isinstance(backend, Finisher) and on_device and (finished := backend.finish(batch, in_order)):
            for name, vectors in zip(self._vectors, finished.vectors, strict=True):
                if len(rows) == len(self):  # they are written from where the device left them
                    self._vectors[name] = vectors
                else:
                    self._vectors[name][job.rows[in_order]] = vectors
            summary = Summary(dict(zip(self._extractor.columns, finished.moments, strict=True)))
            pieces = finished.pieces
        else:
            pooled = backend.run(batch)
            summary = self._keep(rows, [layer[job.whole] for layer in pooled] if partly.any() else pooled)
            pieces = [layer[partly] for layer in pooled]
        return JobResult(summary, job.rows[partly], (batch.stops - batch.starts)[partly], pieces)

    def finish(self, results: Sequence[Outcome]) -> tuple[pa.RecordBatch, Summary]:
        """From those of the `tasks`, in their order."""
        outcomes = [result for result in results if isinstance(result, JobResult)]
        summary = Summary.empty(self._extractor.columns)
        summary.counts = self._counts
        for outcome in outcomes:
            summary.add(outcome.summary)
        if any(len(outcome.piece_rows) for outcome in outcomes):
            summary.add(self._keep(*_join_pieces(outcomes, self._extractor.options.pool)))
        table = self._table
        if self._scoring:
            scores = [result for result in results if isinstance(result, np.ndarray)]
            table = self._with_surprisals(self._scoring, scores)
        for name, vectors in self._vectors.items():
            column = to_column(vectors)
            table = table.append_column(pa.field(name, column.type, nullable=False), column)
        return table, summary

    def _with_surprisals(self, scoring: Scoring, results: list[Floats]) -> pa.RecordBatch:
        bits = scoring.surprisals(results)
        if not np.isfinite(bits).all():
            record = self._record(np.arange(len(self)), ~np.isfinite(bits)[:, None])
            raise InputError(f"The model gives NaN or infinity as a score in record {record}. Try --precision exact.")
        names = beside_scores(self._table.schema.names)
        column = pa.array(bits.astype(np.float32), mask=~scoring.has_score)
        return self._table.rename_columns(names).add_column(names.index("n_tokens") + 1, "surprisal", column)

    def _keep(self, rows: Ints, layers: list[Floats]) -> Summary:
        """Measure finished rows while they are float32, and put them in their places."""
        if not len(rows):
            return Summary({})
        moments = {}
        names, last = list(self._extractor.columns), f"layer_{self._extractor.model.card.depth}"
        if (recipe := self._extractor.recipe) and last in names:
            layers[names.index(last)] = recipe.apply(layers[names.index(last)])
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
