"""Export a folder that SAELens takes as its `cached_activations_path`, in the format that `datasets` saves.

SAELens wants sequences of one length, and flattens them again to train. So rows are packed across records.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from layertap.output.files import check_output, local_folder, names_in
from layertap.views.view import View
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from layertap_engine.system.files import checksum, publish_text, publishing
from .selected import Selected

CONTEXT_SIZE = 128
_DATA, _INFO, _STATE = "data-00000-of-00001.arrow", "dataset_info.json", "state.json"


def check_saelens(folder: Location, *, overwrite: bool) -> None:
    """Raise an error if the export cannot be written to this `folder`."""
    if isinstance(folder, Path) and folder.is_file():
        raise InputError(f"{folder} is a file, and --to saelens writes a folder. Choose another -o.")
    check_output(folder / _STATE, "-o", overwrite=overwrite)
    others = [name for name in names_in(folder) if name not in (_DATA, _INFO, _STATE) and not name.endswith(".tmp")]
    if others:
        raise InputError(f"{folder} holds {others[0]}. Choose a new or empty folder for -o.")


def whole_sequences(view: View, context_size: int) -> View:
    """Return the rows that have tokens, without the last few if those do not fill a sequence."""
    rows = view.numbers[view.valid]
    if 0 < len(rows) < context_size:
        raise InputError(
            f"{view.name} has {len(rows)} rows, and a sequence takes {context_size}. Lower --context-size."
        )
    if left := len(rows) % context_size:
        log.warning("Leaving out the last %d rows, which do not fill a sequence. --context-size 1 keeps all.", left)
    return view.only(rows[: len(rows) - left])


def write_saelens(selected: Selected, place: Location, context_size: int) -> None:
    """Write the sequences, and then the two files that describe them to `datasets`."""
    schema, features = _describe(selected, context_size)
    try:
        with local_folder(place, last=_STATE) as folder:
            with (
                publishing(folder / _DATA) as draft,
                pa.OSFile(str(draft), "wb") as file,  # Windows cannot rename it until it is closed
                pa.ipc.new_stream(file, schema) as writer,
            ):
                for columns in _sequences(selected, context_size):
                    writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
                (folder / _STATE).unlink(missing_ok=True)  # so that an old description is never beside new vectors
            publish_text(folder / _INFO, json.dumps({"features": features}))
            state: dict[str, object] = {
                "_format_columns": None,
                "_format_type": None,
                "_split": None,
                "_format_kwargs": {},
                "_output_all_columns": False,
                "_data_files": [{"filename": _DATA}],
                "_fingerprint": checksum(folder / _DATA)[:16],
            }
            publish_text(folder / _STATE, json.dumps(state))
    except OSError as error:
        raise LayertapError(f"Cannot write {place}: {first_line(error)}. Make room, or choose another -o.") from error


def _describe(selected: Selected, context_size: int) -> tuple[pa.Schema, dict[str, object]]:
    """Return the export's Arrow schema, and the same columns as `datasets` describes them."""
    fields = []
    features: dict[str, object] = {}
    for name, width in selected.widths.items():
        shape = [context_size, width]
        fields.append(_array_field(name, shape, selected.dtype))
        features[name] = {"shape": shape, "dtype": selected.dtype, "_type": "Array2D"}
    if selected.view.options.unit == "token":
        fields.append(pa.field("token_ids", pa.list_(pa.int32(), context_size)))
        element = {"dtype": "int32", "_type": "Value"}
        features["token_ids"] = {"feature": element, "length": context_size, "_type": "Sequence"}
    return pa.schema(fields, {"huggingface": json.dumps({"info": {"features": features}})}), features


def _sequences(selected: Selected, context_size: int) -> Iterator[list[pa.Array]]:
    """Yield the export's columns, some whole sequences at a time."""
    view = selected.view
    token_ids = view.table(["token_id"])["token_id"] if view.options.unit == "token" else None
    rows, step = view.numbers, context_size * max(1, selected.block_rows // context_size)
    for start in range(0, len(rows), step):
        block, columns = slice(start, start + step), []
        for name, width in selected.widths.items():
            values = pa.array(selected.read_as_dtype(name, rows[block]).ravel())
            columns.append(_nested(_nested(values, width), context_size))
        if token_ids is not None:
            columns.append(pa.FixedSizeListArray.from_arrays(token_ids[block].combine_chunks(), context_size))
        yield columns


def _array_field(name: str, shape: list[int], dtype: str) -> pa.Field:
    """Return a field that `datasets` reads as its type `Array2D`."""
    extension = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": json.dumps([shape, dtype]),
    }
    return pa.field(name, pa.list_(pa.list_(pa.from_numpy_dtype(np.dtype(dtype)))), metadata=extension)


def _nested(values: pa.Array, length: int) -> pa.Array:
    """Group the `values` into lists of this `length`."""
    return pa.ListArray.from_arrays(pa.array(np.arange(0, len(values) + 1, length), pa.int32()), values)
