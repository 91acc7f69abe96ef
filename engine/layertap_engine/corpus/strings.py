"""Pass Arrow's strings to kernels and back, without making a Python string of any."""

import numpy as np
import pyarrow as pa

from layertap_kernels.arrays import Bools, Bytes, Ints


def utf8_of(texts: pa.Array) -> tuple[Bytes, Ints]:
    """Their bytes, end to end and read-only, and their offsets. There must be no null."""
    _, bounds, data = texts.buffers()
    offsets = np.frombuffer(bounds or bytes(4), np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    view = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    view.flags.writeable = False  # or each kernel would be compiled for both kinds
    return view, offsets - offsets[0]


def strings_of(data: Bytes, offsets: Ints, valid: Bools | None = None) -> pa.Array:
    bitmap = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    bounds = pa.array(offsets).cast(pa.int32()).buffers()[1]  # it refuses what does not fit
    return pa.StringArray.from_buffers(len(offsets) - 1, bounds, pa.py_buffer(data), bitmap)
