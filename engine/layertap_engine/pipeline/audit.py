"""Hold a store's own vectors against float32, or against the run that resumes it, on a sample of its records."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.backends.choose import Placement
from layertap_engine.backends.guard import EXACT_LIMIT, FAST_LIMIT
from layertap_engine.config.choices import BackendName, PathLike
from layertap_engine.corpus.block import text_lengths
from layertap_engine.store.contents import Contents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.tables import to_matrix
from layertap_engine.system.errors import InputError, LayertapError
from layertap_engine.system.hardware import usable_threads
from layertap_kernels.arrays import Doubles
from .compute import compute
from .extractor import Extractor
from .reload import reload_extractor

RECORDS, _PARTS, _CHARACTERS = 200, 8, 100_000
_SPOT_CHARACTERS, _SPOT_LIMIT = 200, 0.2
"""No rounding comes near this, even in one row."""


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


def audit_store(contents: Contents, finished: Sequence[int], folder: PathLike | None, threads: int | None) -> Audit:
    """The reference is ONNX Runtime on the CPU, or transformers for a model that only it runs."""
    manifest, chance = contents.manifest, np.random.default_rng(0)
    if manifest.options.no_vectors:
        raise InputError("--audit needs stored vectors, and this store was made with --no-vectors.")
    filled = [part for part in finished if manifest.parts[part].rows]
    parts = sorted(chance.permutation(filled)[:_PARTS].tolist())
    if not (blocks := _sample(contents, parts, chance, _CHARACTERS)):
        raise InputError("--audit found no rows with tokens. If the store is unfinished, finish it first.")
    options = msgspec.structs.replace(manifest.options, precision="exact", dtype="float32")
    limit = EXACT_LIMIT if manifest.options == options else FAST_LIMIT
    options = msgspec.structs.replace(options, score=None, boundary="none")
    backend: BackendName = "transformers" if manifest.backend == "transformers" else "onnx"
    placement = Placement(backend, threads=threads or usable_threads())
    extractor = reload_extractor(manifest, options, placement, folder, "--audit")
    if not (compared := _compare(extractor, contents, parts, blocks)):
        raise LayertapError("The store's rows are not those of its records. Check it with --verify.")
    wrong, size, expected = compared
    wrong, tiny = np.nan_to_num(wrong, nan=1e30, posinf=1e30), 1e-30  # a damaged value may be anything
    by_row = np.sqrt(wrong / (size + tiny)).max(axis=0)[np.asarray(expected["n_tokens"]) > 0]
    error = float(np.sqrt(wrong.sum(axis=1) / (size.sum(axis=1) + tiny)).max())
    p99, worst = np.quantile(by_row, [0.99, 1]).tolist()
    return Audit(len(expected["record"].unique()), len(by_row), error, p99, worst, limit)


def check_finished_rows(extractor: Extractor, store: StoreFolder) -> None:
    """Before a store is resumed. A corrected release, a library or a file that no hash covers may compute otherwise."""
    manifest, missing = store.manifest, set(store.missing_parts())
    finished = (part for part, own in enumerate(manifest.parts) if own.rows and part not in missing)
    parts = list(islice((part for part in finished if not store.damaged_parts([part])), 1))
    if manifest.options.no_vectors or extractor.model.live_device or not parts:
        return
    blocks = _sample(store, parts, np.random.default_rng(0), _SPOT_CHARACTERS)
    if not blocks or text_lengths(blocks[0]).max() > 100 * _SPOT_CHARACTERS:
        return
    compared = _compare(extractor, store, parts, blocks)
    if not compared or (compared[0].sum(axis=1) > _SPOT_LIMIT**2 * compared[1].sum(axis=1)).any():
        raise InputError(
            f"Part {parts[0]} of {store.path} holds other vectors than this run gives for its records. The model's "
            "recipe or tokenizer has changed, or an earlier release read it wrongly. Start again with --overwrite."
        )


def _compare(
    extractor: Extractor, contents: Contents, parts: Sequence[int], blocks: list[pa.RecordBatch]
) -> tuple[Doubles, Doubles, pa.Table] | None:
    """By column and row: the squares of the stored vectors' errors, and of the new ones' lengths; and the new rows.

    None if the rows themselves differ.
    """
    with ThreadPoolExecutor(extractor.threads) as pool:
        computed = filter(None, compute(extractor, extractor.cutter, [blocks], pool, lambda rows, tokens: None))
        expected = pa.Table.from_batches(rows for rows, _ in computed)
    numbers, columns = expected["record"].unique(), ["record", "index", *extractor.columns]
    batches = contents.rows(columns, mapped=True, parts=parts)
    stored = pa.Table.from_batches(batch.filter(pc.is_in(batch["record"], numbers)) for batch in batches)
    if not stored.select(columns[:2]).equals(expected.select(columns[:2])):
        return None

    wrong, size = np.zeros((2, len(extractor.columns), len(stored)))
    for place, name in enumerate(extractor.columns):
        ours, true = (to_matrix(table[name].combine_chunks()).astype(np.float64) for table in (stored, expected))
        wrong[place], size[place] = np.square(ours - true).sum(axis=1), np.square(true).sum(axis=1)
    return wrong, size, expected


def _sample(
    contents: Contents, parts: Sequence[int], chance: np.random.Generator, characters: int
) -> list[pa.RecordBatch]:
    """Of the records that have a row with tokens, in order. It takes fewer if they are long."""
    batches = contents.rows(["record", "n_tokens"], mapped=True, parts=parts) if parts else []
    numbers = [np.asarray(batch["record"])[np.asarray(batch["n_tokens"]) > 0] for batch in batches]
    if not any(map(len, numbers)):
        return []
    blocks = list(contents.records(parts))
    table = pa.Table.from_batches(blocks)
    drawn = chance.permutation(np.flatnonzero(np.isin(table["record"], np.concatenate(numbers))))[:RECORDS]
    lengths = np.concatenate([text_lengths(block).sum(axis=1) for block in blocks])[drawn]
    return list(table.take(np.sort(drawn[np.cumsum(lengths) - lengths < characters])).combine_chunks().to_batches())
