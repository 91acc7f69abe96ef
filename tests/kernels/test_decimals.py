import numpy as np
from hypothesis import given, strategies as st

from layertap_kernels.decimals import decimal_rows


@given(st.lists(st.floats(-1e6, 1e6, width=32) | st.floats(width=32), min_size=1, max_size=8))
def test_equals_printf(values):
    rows = np.array([values, values[::-1]], np.float32)
    assert decimal_rows(rows, b",") == [b",".join(b"%.6f" % value for value in row) for row in rows.tolist()]
