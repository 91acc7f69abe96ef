"""Hold a store's own vectors against float32, on a seeded sample of its records."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.backends.choose import Placement
from layertap_engine.backends.guard import EXACT_LIMIT, FAST_LIMIT
from layertap_engine.config.choices import BackendName, PathLike
from layertap_engine.corpus.block import text_lengths
from layertap_engine.store.contents import Contents
from layertap_engine.store.tables import to_matrix
from layertap_engine.system.errors import InputError, LayertapError
from layertap_engine.system.hardware import usable_threads
from .compute import compute
from .extractor import Extractor
from .reload import reload_model

RECORDS, _PARTS, _CHARACTERS = 200, 8, 100_000


@dataclass(frozen=True)
class Audit:
    """Errors are ‖stored - float32‖ / ‖float32‖."""

    records: int
    rows: int
    error: float
    """Over all those rows, in the worst layer."""
    row_error_p99: float
    """Of single rows, each in its worst layer."""
    row_error_max: float
    limit: float
    """What the store's precision promises for `error`."""


def audit_store(contents: Contents, finished: Sequence[int], folder: PathLike | None) -> Audit:
    """The reference is ONNX Runtime on the CPU, or transformers for a model that only it runs."""
    manifest, chance = contents.manifest, np.random.default_rng(0)
    if manifest.options.no_vectors:
        raise InputError("--audit needs stored vectors, and this store was made with --no-vectors.")
    filled = [part for part in finished if manifest.parts[part].rows]
    parts = sorted(chance.permutation(filled)[:_PARTS].tolist())
    if not (blocks := _sample(contents, parts, chance)):
        raise InputError("--audit found no rows with tokens. If the store is unfinished, finish it first.")
    options = msgspec.structs.replace(manifest.options, precision="exact", dtype="float32")
    limit = EXACT_LIMIT if manifest.options == options else FAST_LIMIT
    options = msgspec.structs.replace(options, score=None, boundary="none")
    backend: BackendName = "transformers" if manifest.backend == "transformers" else "onnx"
    placement = Placement(backend, threads=usable_threads())
    extractor = Extractor(reload_model(manifest, folder, "--audit"), options, placement)
    with ThreadPoolExecutor(extractor.threads) as pool:
        computed = filter(None, compute(extractor, extractor.cutter, [blocks], pool, lambda rows, tokens: None))
        expected = pa.Table.from_batches(rows for rows, _ in computed)
    numbers, columns = expected["record"].unique(), ["record", "index", *manifest.columns]
    batches = contents.rows(columns, mapped=True, parts=parts)
    stored = pa.Table.from_batches(batch.filter(pc.is_in(batch["record"], numbers)) for batch in batches)
    if not stored.select(columns[:2]).equals(expected.select(columns[:2])):
        raise LayertapError("The store's rows are not those of its records. Check it with --verify.")

    wrong, size = np.zeros((2, len(manifest.columns), len(stored)))
    for place, name in enumerate(manifest.columns):
        ours, true = (to_matrix(table[name].combine_chunks()).astype(np.float64) for table in (stored, expected))
        wrong[place], size[place] = np.square(ours - true).sum(axis=1), np.square(true).sum(axis=1)
    wrong, tiny = np.nan_to_num(wrong, nan=1e30, posinf=1e30), 1e-30  # a damaged value may be anything
    by_row = np.sqrt(wrong / (size + tiny)).max(axis=0)[np.asarray(expected["n_tokens"]) > 0]
    error = float(np.sqrt(wrong.sum(axis=1) / (size.sum(axis=1) + tiny)).max())
    p99, worst = np.quantile(by_row, [0.99, 1]).tolist()
    return Audit(len(numbers), len(by_row), error, p99, worst, limit)


def _sample(contents: Contents, parts: Sequence[int], chance: np.random.Generator) -> list[pa.RecordBatch]:
    """Of the records that have a row with tokens, in order. It takes fewer if they are long."""
    batches = contents.rows(["record", "n_tokens"], mapped=True, parts=parts) if parts else []
    numbers = [np.asarray(batch["record"])[np.asarray(batch["n_tokens"]) > 0] for batch in batches]
    if not any(map(len, numbers)):
        return []
    blocks = list(contents.records(parts))
    table = pa.Table.from_batches(blocks)
    drawn = chance.permutation(np.flatnonzero(np.isin(table["record"], np.concatenate(numbers))))[:RECORDS]
    lengths = np.concatenate([text_lengths(block).sum(axis=1) for block in blocks])[drawn]
    return list(table.take(np.sort(drawn[np.cumsum(lengths) - lengths < _CHARACTERS])).combine_chunks().to_batches())
