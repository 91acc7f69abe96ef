"""A folder that SAELens takes as its `cached_activations_path`. It is one of those that `datasets` saves.

SAELens wants sequences of one length, and flattens them again to train. So rows are packed across records.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from layertap.output.files import check_output, local_folder, names_in
from layertap.views.view import View
from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import InputError, LayertapError, first_line, log
from layertap_engine.system.publish import checksum, publish_text, publishing
from .selected import Selected

CONTEXT_SIZE = 128
_DATA, _INFO, _STATE = "data-00000-of-00001.arrow", "dataset_info.json", "state.json"


def check_saelens(folder: Location, *, overwrite: bool) -> None:
    if isinstance(folder, Path) and folder.is_file():
        raise InputError(f"{folder} is a file, and --to saelens writes a folder. Choose another -o.")
    check_output(folder / _STATE, "-o", overwrite=overwrite)
    if others := [name for name in names_in(folder) if name not in (_DATA, _INFO, _STATE) and name[-4:] != ".tmp"]:
        raise InputError(f"{folder} holds {others[0]}. Choose a new or empty folder for -o.")


def whole_sequences(view: View, context_size: int) -> View:
    """The rows that have tokens, but for those that do not fill a last sequence."""
    rows = view.numbers[view.valid]
    if 0 < len(rows) < context_size:
        raise InputError(
            f"{view.name} has {len(rows)} rows, and a sequence takes {context_size}. Lower --context-size."
        )
    if left := len(rows) % context_size:
        log.warning("Leaving out the last %d rows, which do not fill a sequence. --context-size 1 keeps all.", left)
    return view.only(rows[: len(rows) - left])


def write_saelens(selected: Selected, place: Location, context_size: int) -> None:
    view, dtype = selected.view, selected.dtype
    shapes = {name: [context_size, width] for name, width in selected.widths.items()}
    features: dict[str, object] = {
        name: {"shape": shape, "dtype": dtype, "_type": "Array2D"} for name, shape in shapes.items()
    }
    fields = [_array_field(name, shape, dtype) for name, shape in shapes.items()]
    if ids := view.table(["token_id"])["token_id"] if view.options.unit == "token" else None:
        features["token_ids"] = {
            "feature": {"dtype": "int32", "_type": "Value"},
            "length": context_size,
            "_type": "Sequence",
        }
        fields.append(pa.field("token_ids", pa.list_(pa.int32(), context_size)))
    schema = pa.schema(fields, {"huggingface": json.dumps({"info": {"features": features}})})
    rows, step = view.numbers, context_size * max(1, selected.block_rows // context_size)
    state = dict.fromkeys(["_format_columns", "_format_type", "_split"]) | {
        "_format_kwargs": {},
        "_output_all_columns": False,
    }
    try:
        with local_folder(place, last=_STATE) as folder:
            with publishing(folder / _DATA) as draft, pa.ipc.new_stream(str(draft), schema) as writer:
                for start in range(0, len(rows), step):
                    blocks = (selected.read_stored(name, rows[start : start + step]) for name in shapes)
                    columns = [_nested(_nested(pa.array(one.ravel()), one.shape[1]), context_size) for one in blocks]
                    if ids:
                        columns.append(
                            pa.FixedSizeListArray.from_arrays(ids[start : start + step].combine_chunks(), context_size)
                        )
                    writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
                (folder / _STATE).unlink(missing_ok=True)  # an old description must never meet new vectors
            publish_text(folder / _INFO, json.dumps({"features": features}))
            own = {"_data_files": [{"filename": _DATA}], "_fingerprint": checksum(folder / _DATA)[:16]}
            publish_text(folder / _STATE, json.dumps({**state, **own}))
    except OSError as error:
        raise LayertapError(f"Cannot write {place}: {first_line(error)}. Make room, or choose another -o.") from error


def _array_field(name: str, shape: list[int], dtype: str) -> pa.Field:
    extension = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": json.dumps([shape, dtype]),
    }
    return pa.field(name, pa.list_(pa.list_(pa.from_numpy_dtype(np.dtype(dtype)))), metadata=extension)


def _nested(values: pa.Array, length: int) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.arange(0, len(values) + 1, length), pa.int32()), values)
