"""What is gathered about a part while its rows stream by."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa

from layertap_kernels.moments import Moments

_VECTORS = ("mean", "deviations", "unit_sum", "unit_squares")
_SCHEMA = pa.schema(
    {"column": pa.string(), "count": pa.int64(), "norm_sum": pa.float64()}
    | dict.fromkeys(_VECTORS, pa.list_(pa.float64()))
)


@dataclass
class Summary:
    """Floating-point sums depend on their order, so summaries are always added in corpus order."""

    moments: dict[str, Moments]
    """By vector column."""
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def empty(cls, widths: Mapping[str, int]) -> Self:
        return cls({column: Moments.empty(width) for column, width in widths.items()})

    def add(self, other: "Summary") -> None:
        self.counts.update(other.counts)
        for column, moments in other.moments.items():
            self.moments[column] += moments


def moments_to_arrow(moments: dict[str, Moments]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([{"column": name, **vars(one)} for name, one in moments.items()], _SCHEMA)


def moments_from_arrow(batch: pa.RecordBatch) -> dict[str, Moments]:
    return {
        batch["column"][row].as_py(): Moments(
            batch["count"][row].as_py(),
            batch["norm_sum"][row].as_py(),
            *(np.array(batch[name][row].values) for name in _VECTORS),
        )
        for row in range(len(batch))
    }
