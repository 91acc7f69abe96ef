"""Exports that keep every row and column: one Arrow, Parquet or NumPy file."""

import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap_engine.config.choices import Format
from layertap_engine.store.tables import to_column, write_batches
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.files import WriteBack
from .selected import BLOCK_VALUES, Labels, Selected

_LONGEST_IN_A_TABLE, _LONGEST_IN_AN_ARRAY = 4096, 256
"""The longest value of a record that is repeated for each row. NumPy pads every string to the longest one."""


def write_table(selected: Selected, path: Path, file_format: Format) -> None:
    """Write one Arrow or Parquet file."""
    _check_names(selected)
    labels = Labels(selected.view, selected.columns, _LONGEST_IN_A_TABLE)

    def batches() -> Iterator[pa.RecordBatch]:
        rows = selected.view.numbers
        for batch in labels.scan(labels.names, 4 * selected.block_rows):
            numbers, rows = rows[: len(batch)], rows[len(batch) :]
            for name in selected.columns:
                column = to_column(selected.read_as_dtype(name, numbers))
                batch = batch.append_column(pa.field(name, column.type, nullable=False), column)
            yield batch

    write_batches(path, file_format, batches())


def write_npz(selected: Selected, path: Path) -> None:
    """Write an npz file a block at a time, since NumPy's own writer needs every array in memory.

    Nothing is pickled, so `np.load` reads the file without `allow_pickle`.
    """
    _check_names(selected)
    labels, rows = Labels(selected.view, selected.columns, _LONGEST_IN_AN_ARRAY), selected.view.numbers
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        write_array = partial(_write_array, archive, WriteBack(file))
        for name in selected.columns:
            # The next block is read while this one is being written.
            blocks = map_ahead(partial(selected.read_as_dtype, name), selected.blocks(rows), min(2, pa.cpu_count()))
            write_array(name, np.dtype(selected.dtype), (len(rows), selected.widths[name]), blocks)
        for name in labels.names:
            column = pa.Table.from_batches(labels.scan([name]))[name]
            if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
                log.warning("Leaving out the column %s, since an npz file cannot hold %s.", name, column.type)
            else:
                dtype, filled = _without_nulls(column)
                size = max(1, BLOCK_VALUES // dtype.itemsize)
                blocks = (np.asarray(filled[start : start + size]).astype(dtype) for start in range(0, len(rows), size))
                write_array(name, dtype, (len(rows),), blocks)


def _without_nulls(column: pa.ChunkedArray) -> tuple[np.dtype[Any], pa.ChunkedArray]:
    """Return the NumPy type for a column, and the column with its nulls filled.

    A null becomes -1 among integers, NaN among floats, and otherwise an empty string.
    """
    if pa.types.is_integer(column.type) and column.null_count and pc.any(pc.equal(column, -1)).as_py():
        is_exact = pc.max(pc.abs(column)).as_py() <= 2**53  # -1 is taken, so the column becomes floats, or else text
        column = column.cast(pa.float64() if is_exact else pa.string())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        filled = column.fill_null(-1 if pa.types.is_integer(column.type) else np.nan)
        return np.asarray(filled[:1]).dtype, filled
    if pa.types.is_boolean(column.type) and not column.null_count:
        return np.dtype(bool), column
    filled = column.cast(pa.string()).fill_null("")
    return np.dtype(f"U{max(1, pc.max(pc.utf8_length(filled)).as_py())}"), filled


def _write_array(
    archive: zipfile.ZipFile,
    write_back: WriteBack,
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    blocks: Iterable[NDArray[Any]],
) -> None:
    # A column's name is the user's text, and must not become a path when the archive is unpacked.
    with archive.open(name.replace("/", "_").replace("\\", "_") + ".npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for block in blocks:
            file.write(block.reshape(-1).view(np.uint8).data)
            write_back.advance()


def _check_names(selected: Selected) -> None:
    """Raise an error if a column of the rows has the name that combined layers would get."""
    if clashes := set(selected.columns) & set(selected.view.row_columns):
        raise InputError(f'{selected.view.name} has a column named "{min(clashes)}" already. Leave out --combine.')
