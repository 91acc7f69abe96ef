"""Check a store's rows by computing a sample of its records again: for `--audit`, and before it is resumed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.backends.accuracy import EXACT_LIMIT, FAST_LIMIT, ROW_LIMIT, SCORE_LIMIT
from layertap_engine.backends.choose import Placement
from layertap_engine.config.choices import BackendName, PathLike
from layertap_engine.corpus.block import text_lengths
from layertap_engine.store.contents import Contents
from layertap_engine.store.conventions import can_repeat_scores
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.tables import to_matrix
from layertap_engine.system.cpus import usable_threads
from layertap_engine.system.errors import InputError, LayertapError
from layertap_kernels.arrays import Doubles
from .compute import compute_blocks
from .extractor import Extractor, reload_extractor

RECORDS = 200
"""The largest number of records in a sample."""
_AUDIT_PARTS = 8
_AUDIT_CHARACTERS = 100_000
_PLL_CHARACTERS = 3_000
"""A pseudo-log-likelihood runs a whole record for each of its tokens, so its sample is smaller."""
_SPOT_CHECK_CHARACTERS = 200
_SPOT_CHECK_LIMIT = 0.2
"""No rounding error comes near this, even in a single row."""


@dataclass(frozen=True)
class Audit:
    """The errors of a sample of a store's rows. That of vectors is measured as ‖stored - float32‖ / ‖float32‖.

    An error is None if the store has no such values to audit.
    """

    records: int
    rows: int
    error: float | None
    """The error over all the sampled rows, in the worst layer."""
    row_error_p99: float | None
    """The 99th percentile of the errors of single rows, each in its worst layer."""
    row_error_max: float | None
    limit: float
    """The largest `error` that the store's precision allows."""
    row_limit: float = ROW_LIMIT
    score_error_max: float | None = None
    """The largest error of a row's score, in bits for each of its tokens."""
    score_limit: float = SCORE_LIMIT

    @property
    def faults(self) -> list[str]:
        """A sentence for each limit that was passed."""
        checks = (
            ("The audited rows are off by {:.1e}", self.error, self.limit),
            ("A single row is off by {:.1e}", self.row_error_max, self.row_limit),
            ("A score is off by {:.1e} bits a token", self.score_error_max, self.score_limit),
        )
        return [
            f"{text.format(error)}, over the limit of {limit:.0e}."
            for text, error, limit in checks
            if error and error > limit
        ]


def audit_store(contents: Contents, finished: Sequence[int], folder: PathLike | None, threads: int | None) -> Audit:
    """Compare a sample from the `finished` parts with float32. The model is loaded from `folder`, if that is given.

    The reference is ONNX Runtime on the CPU, or transformers for a model that only transformers runs.
    """
    manifest, rng = contents.manifest, np.random.default_rng(0)
    score = manifest.options.score if can_repeat_scores(manifest.options) else None
    if manifest.options.no_vectors and not score:
        cause = "This release cannot repeat its scores" if manifest.options.score else "It has no scores"
        raise InputError(f"--audit needs stored vectors or scores, and this store was made with --no-vectors. {cause}.")
    with_rows = [part for part in finished if manifest.parts[part].rows]
    parts = sorted(rng.permutation(with_rows)[:_AUDIT_PARTS].tolist())
    blocks = _sample_records(
        contents, parts, rng, _PLL_CHARACTERS if score in ("pll", "pll-l2r") else _AUDIT_CHARACTERS
    )
    if not blocks:
        raise InputError("--audit found no rows with tokens. If the store is unfinished, finish it first.")

    exact = msgspec.structs.replace(manifest.options, precision="exact", dtype="float32")
    limit = EXACT_LIMIT if manifest.options == exact else FAST_LIMIT
    options = exact if score else exact.without_scores()
    backend: BackendName = "transformers" if manifest.backend == "transformers" else "onnx"
    placement = Placement(backend, threads=threads or usable_threads())
    extractor = reload_extractor(manifest, options, placement, folder, "--audit")
    comparison = _compare(extractor, contents, parts, blocks)
    if not comparison:
        raise LayertapError("The store's rows are not those of its records. Check it with --verify.")

    squared_errors, squared_norms, rows, stored_scores = comparison
    tokens = np.asarray(rows["n_tokens"])
    audit = Audit(len(rows["record"].unique()), int(np.count_nonzero(tokens)), None, None, None, limit)
    if stored_scores is not None:
        scores = np.asarray(rows["surprisal"], np.float64)  # a null becomes NaN
        bits = np.where(np.isnan(scores) & np.isnan(stored_scores), 0, np.abs(scores - stored_scores))
        audit = replace(audit, score_error_max=float((_finite(bits) / np.maximum(tokens, 1)).max()))
    if manifest.options.no_vectors:
        return audit
    squared_errors, tiny = _finite(squared_errors), 1e-30
    row_errors = np.sqrt(squared_errors / (squared_norms + tiny)).max(axis=0)[tokens > 0]
    error = float(np.sqrt(squared_errors.sum(axis=1) / (squared_norms.sum(axis=1) + tiny)).max())
    p99, worst = np.quantile(row_errors, [0.99, 1]).tolist()
    return replace(audit, error=error, row_error_p99=p99, row_error_max=worst)


def _finite(errors: Doubles) -> Doubles:
    """A damaged value may be anything, and must count as a large error."""
    return np.nan_to_num(errors, nan=1e30, posinf=1e30)


def check_finished_rows(extractor: Extractor, store: StoreFolder) -> None:
    """Refuse to resume a store if a few of its finished rows now come out differently.

    That can follow from a fix in layertap, a new version of a library, or a change in a file that no hash covers.
    """
    manifest, missing = store.manifest, set(store.missing_parts())
    if manifest.options.no_vectors or extractor.model.live_device:
        return
    finished = (number for number, part in enumerate(manifest.parts) if part.rows and number not in missing)
    part = next((number for number in finished if not store.damaged_parts([number])), None)
    if part is None:
        return
    blocks = _sample_records(store, [part], np.random.default_rng(0), _SPOT_CHECK_CHARACTERS)
    if not blocks or text_lengths(blocks[0]).max() > 100 * _SPOT_CHECK_CHARACTERS:  # that would take too long
        return
    if comparison := _compare(extractor, store, [part], blocks):
        allowed = _SPOT_CHECK_LIMIT**2 * comparison.squared_norms.sum(axis=1)
        if not (comparison.squared_errors.sum(axis=1) > allowed).any():
            return
    raise InputError(
        f"Part {part} of {store.path} holds other vectors than this run gives for its records. The model's "
        "recipe or tokenizer has changed, or an earlier release read it wrongly. Start again with --overwrite."
    )


class _Comparison(NamedTuple):
    squared_errors: Doubles
    """(vector columns, rows): the squared distance between each stored vector and the new one."""
    squared_norms: Doubles
    """(vector columns, rows): the squared length of each new vector."""
    rows: pa.Table
    """The rows that were computed again."""
    stored_scores: Doubles | None
    """The store's score of each row, or NaN where it has none. This is None if no scores were computed."""


def _compare(
    extractor: Extractor, contents: Contents, parts: Sequence[int], blocks: list[pa.RecordBatch]
) -> _Comparison | None:
    """Compute the blocks, and compare them with the store. Returns None if they do not even have the same rows."""
    tables, _ = compute_blocks(extractor, blocks)
    computed = pa.Table.from_batches(tables)
    records, keys = computed["record"].unique(), ["record", "index"]
    columns = [] if extractor.options.no_vectors else list(extractor.columns)
    wanted = [*keys, "surprisal"] if extractor.options.score else keys
    stored_rows, stored_vectors = [], []
    for chunk, batch in zip(contents.chunks(parts), contents.rows(wanted, parts=parts), strict=True):
        rows = np.flatnonzero(np.isin(batch["record"], records))
        stored_rows.append(batch.take(rows))
        if len(rows) and columns:
            arrays = contents.arrays(chunk, columns, slice(rows[0], rows[-1] + 1))
            stored_vectors.append([array[rows - rows[0]] for array in arrays])
    stored = pa.Table.from_batches(stored_rows)
    if not stored.select(keys).equals(computed.select(keys)):
        return None

    squared_errors, squared_norms = np.zeros((2, len(columns), len(computed)))
    for place, name in enumerate(columns):
        old = np.concatenate([arrays[place] for arrays in stored_vectors], dtype=np.float64)
        new = to_matrix(computed[name].combine_chunks()).astype(np.float64)
        squared_errors[place] = np.square(old - new).sum(axis=1)
        squared_norms[place] = np.square(new).sum(axis=1)
    scores = np.asarray(stored["surprisal"], np.float64) if extractor.options.score else None
    return _Comparison(squared_errors, squared_norms, computed, scores)


def _sample_records(
    contents: Contents, parts: Sequence[int], rng: np.random.Generator, characters: int
) -> list[pa.RecordBatch]:
    """Draw records that have a row with tokens, until there are `RECORDS` or they hold so many `characters`.

    They are returned as blocks, in corpus order.
    """
    batches = contents.rows(["record", "n_tokens"], mapped=True, parts=parts) if parts else []
    eligible = [np.asarray(batch["record"])[np.asarray(batch["n_tokens"]) > 0] for batch in batches]
    if not any(map(len, eligible)):
        return []
    blocks = list(contents.records(parts))
    table = pa.Table.from_batches(blocks)
    drawn = rng.permutation(np.flatnonzero(np.isin(table["record"], np.concatenate(eligible))))[:RECORDS]
    lengths = np.concatenate([text_lengths(block).sum(axis=1) for block in blocks])[drawn]
    drawn = drawn[np.cumsum(lengths) - lengths < characters]
    return list(table.take(np.sort(drawn)).combine_chunks().to_batches())
