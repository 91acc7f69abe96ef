"""Run a chunk's batches through the model, and assemble its rows with their vectors, scores and statistics."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from layertap_engine.backends.protocol import Backend, Finisher
from layertap_engine.config.choices import Pool
from layertap_engine.corpus.block import beside_scores
from layertap_engine.store.contents import Summary
from layertap_engine.store.tables import to_column
from layertap_engine.system.errors import InputError
from layertap_engine.tokenize.batch import PackedBatch
from layertap_engine.tokenize.row_batches import RowBatch
from layertap_engine.tokenize.scoring import Scoring
from layertap_kernels.arrays import Bools, Floats, Ints
from layertap_kernels.half import narrow
from layertap_kernels.moments import Moments
from layertap_kernels.ragged import offsets_of
from .batching import TokenizedChunk
from .extractor import Extractor
from .progress import Advance

Result = TypeVar("Result")
ChunkResult = tuple[pa.RecordBatch, Summary]
"""A chunk's finished rows, and their statistics."""


@dataclass(frozen=True)
class _BatchResult:
    """What is left to do after a batch. It is done in the order of the batches, so that timing changes no byte.

    A row that continues in another window gets only a partial vector from each batch.
    """

    summary: Summary
    """The statistics of the rows that the batch finished."""
    partial_rows: Ints
    """The row that each partial vector belongs to."""
    partial_tokens: Ints
    """How many tokens each partial vector pools."""
    partial_vectors: list[Floats]
    """One matrix for each vector column."""


class Chunk:
    """A chunk while it is being computed. Call `start`, and later `finish`."""

    def __init__(self, extractor: Extractor, tokenized: TokenizedChunk) -> None:
        self._extractor = extractor
        self._tokenized = tokenized
        self.rows, self.batch_count = len(tokenized.table), tokenized.batch_count
        stored = {} if extractor.options.no_vectors else extractor.columns
        # One large allocation goes back to the system when it is freed. Many small ones would stay with the process.
        bounds = self.rows * offsets_of(list(stored.values()))
        memory = np.zeros(bounds[-1], extractor.options.dtype)
        self._vectors = {
            name: memory[start:stop].reshape(self.rows, width)
            for (name, width), (start, stop) in zip(stored.items(), pairwise(bounds.tolist()), strict=True)
        }
        self._vector_results: list[Future[_BatchResult]] = []
        self._score_results: list[Future[tuple[list[Floats], Counter[str]]]] = []

    def start(self, pool: Executor, advance: Advance) -> None:
        """Submit every batch to the `pool` of threads. They fill different rows, so any number may run at once."""
        batches, scoring = self._tokenized.batches, self._tokenized.scoring
        scoring_batches = scoring.batches if scoring else []
        rows_per_token = self.rows / max(1, sum(batch.tokens for batch in (*batches, *scoring_batches)))

        def run_and_report(run: Callable[[RowBatch], Result], batch: RowBatch) -> Result:
            result = run(batch)
            advance(batch.tokens * rows_per_token, batch.tokens)
            return result

        for batch in batches:
            self._vector_results.append(pool.submit(run_and_report, self._compute_vectors, batch))
        for batch in scoring_batches:
            self._score_results.append(pool.submit(run_and_report, self._compute_scores, batch))

    def finish(self) -> ChunkResult:
        """Wait for the batches, and put their results together."""
        results = [future.result() for future in self._vector_results]
        scores = [future.result() for future in self._score_results]
        summary = Summary.empty(self._extractor.columns)
        summary.counts = Counter(self._tokenized.counts)
        for result in results:
            summary.add(result.summary)
        for _, counts in scores:
            summary.counts.update(counts)
        if any(len(result.partial_rows) for result in results):
            rows, layers = _join_partial_vectors(results, self._extractor.options.pool)
            summary.add(self._store_rows(rows, layers))
        table = self._tokenized.table
        if self._tokenized.scoring:
            table = self._with_surprisals(self._tokenized.scoring, [bits for bits, _ in scores])
            bits = table["surprisal"].drop_null().to_numpy().astype(np.float64)
            summary.counts.update(scored=len(bits), microbits=max(0, int(np.rint(bits * 1e6).sum())))
        for name, vectors in self._vectors.items():
            column = to_column(vectors)
            table = table.append_column(pa.field(name, column.type, nullable=False), column)
        return table, summary

    def _compute_scores(self, row_batch: RowBatch) -> tuple[list[Floats], Counter[str]]:
        return _run_and_count(self._extractor.scorer, row_batch.batch)

    def _compute_vectors(self, row_batch: RowBatch) -> _BatchResult:
        backend, recipe, batch = self._extractor.backend, self._extractor.recipe, row_batch.batch
        is_whole, is_partial = row_batch.whole, ~row_batch.whole
        whole_rows = row_batch.rows[is_whole]
        spans_by_row = np.flatnonzero(is_whole)[np.argsort(whole_rows, kind="stable")]

        finished = None
        if isinstance(backend, Finisher) and len(whole_rows) and not (recipe and recipe.steps):
            finished = backend.finish(batch, spans_by_row)  # the back end measures and casts the rows itself
        if finished:
            for name, vectors in zip(self._vectors, finished.vectors, strict=True):
                if len(whole_rows) == self.rows:  # no copy is needed, so they are written from where they are
                    self._vectors[name] = vectors
                else:
                    self._vectors[name][row_batch.rows[spans_by_row]] = vectors
            summary = Summary(dict(zip(self._extractor.columns, finished.moments, strict=True)))
            summary.counts = Counter(computed=len(batch.ids), recomputed=finished.recomputed)
            partial_vectors = finished.partials
        else:
            pooled, counts = _run_and_count(backend, batch)
            whole_vectors = [layer[is_whole] for layer in pooled] if is_partial.any() else pooled
            summary = self._store_rows(whole_rows, whole_vectors)
            summary.counts = counts
            partial_vectors = [layer[is_partial] for layer in pooled]
        lengths = batch.stops - batch.starts
        return _BatchResult(summary, row_batch.rows[is_partial], lengths[is_partial], partial_vectors)

    def _store_rows(self, rows: Ints, layers: list[Floats]) -> Summary:
        """Cast finished rows to the storage type and put them in place. Returns their statistics, taken in float32."""
        if not len(rows):
            return Summary({})
        extractor = self._extractor
        names = list(extractor.columns)
        last_layer = f"layer_{extractor.model.card.depth}"
        if extractor.recipe and last_layer in names:
            place = names.index(last_layer)
            layers[place] = extractor.recipe.apply(layers[place])
        moments = {}
        for name, values in zip(names, layers, strict=True):
            moments[name] = Moments.of(values)
            if not np.isfinite(moments[name].norm_sum):
                record = self._first_bad_record(rows, ~np.isfinite(values))
                in_float16 = extractor.choice.gpus and extractor.choice.error
                remedy = "It may overflow float16: use --precision exact." if in_float16 else "Check its weights."
                raise InputError(f"The model gives NaN or infinity in {name} for record {record}. {remedy}")
            if self._vectors and not narrow(values, self._vectors[name], rows):
                record = self._first_bad_record(rows, ~np.isfinite(self._vectors[name][rows]))
                raise InputError(
                    f"{name} reaches {np.abs(values).max():.3g} in record {record}, and float16 ends at 65504. "
                    "Extract with --dtype float32 --overwrite."
                )
        return Summary(moments)

    def _with_surprisals(self, scoring: Scoring, scores: list[list[Floats]]) -> pa.RecordBatch:
        """Add the columns of scores. Each batch has a result for each scored layer, and the last is the model's own."""
        table, options = self._tokenized.table, self._extractor.options
        columns = {"surprisal": self._surprisals(scoring, [own[-1] for own in scores])}
        for place, layer in enumerate(options.layers if options.lens else ()):
            results = [own[place] for own in scores]
            columns[f"surprisal_{layer}"] = self._surprisals(scoring, results)
            tokens = scoring.top_tokens(results)
            spelt = self._extractor.tokenizer.strings(tokens[tokens >= 0])
            columns[f"prediction_{layer}"] = spelt.take(pa.array(np.cumsum(tokens >= 0) - 1, mask=tokens < 0))
        names = beside_scores(table.schema.names, lens=options.lens)
        table = table.rename_columns(names)
        for place, (name, column) in enumerate(columns.items(), names.index("n_tokens") + 1):
            table = table.add_column(place, name, column)
        return table

    def _surprisals(self, scoring: Scoring, results: list[Floats]) -> pa.Array:
        bits = scoring.surprisals(results)
        if not np.isfinite(bits).all():
            record = self._first_bad_record(np.arange(self.rows), ~np.isfinite(bits)[:, None])
            raise InputError(f"The model gives NaN or infinity as a score in record {record}. Try --precision exact.")
        return pa.array(bits.astype(np.float32), mask=~scoring.has_score)

    def _first_bad_record(self, rows: Ints, is_bad: Bools) -> int:
        """Return the number of the first record with a bad value. `is_bad` has a line for each of the `rows`."""
        return int(self._tokenized.table["record"][rows[is_bad.any(axis=1)].min()].as_py())


def _run_and_count(backend: Backend, batch: PackedBatch) -> tuple[list[Floats], Counter[str]]:
    """Run a batch. If the back end repairs tokens, also count those that it computed, and those computed again."""
    if not isinstance(backend, Finisher):
        return backend.run(batch), Counter()
    vectors, recomputed = backend.run_and_count(batch)
    return vectors, Counter(computed=len(batch.ids), recomputed=recomputed)


def _join_partial_vectors(results: Sequence[_BatchResult], pool: Pool) -> tuple[Ints, list[Floats]]:
    """Pool the partial vectors of each row. Returns those rows, and a matrix of their vectors for each column."""
    partial_rows = np.concatenate([result.partial_rows for result in results])
    order = np.argsort(partial_rows, kind="stable")
    by_column = zip(*(result.partial_vectors for result in results), strict=True)
    layers = (np.concatenate(matrices)[order] for matrices in by_column)
    if pool == "endpoints":  # a row's two vectors are numbered 2 * row and 2 * row + 1, and go side by side
        return partial_rows[order][::2] // 2, [partials.reshape(len(partials) // 2, -1) for partials in layers]
    rows, firsts = np.unique(partial_rows[order], return_index=True)
    weights = np.concatenate([result.partial_tokens for result in results])[order, None].astype(np.float64)
    joined = []
    for partials in layers:
        if pool == "max":
            joined.append(np.maximum.reduceat(partials, firsts))
        else:
            mean = np.add.reduceat(partials * weights, firsts) / np.add.reduceat(weights, firsts)
            joined.append(mean.astype(np.float32))
    return rows, joined
