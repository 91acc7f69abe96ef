"""What is to be exported: some rows of a store, and their vectors under the names that they will have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from layertap.features.gather import Gatherer
from layertap.views.view import View
from layertap_engine.config.choices import DType
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.half import narrow

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Selected:
    view: View
    columns: Mapping[str, Gatherer]
    """`layer_8` and so on, or `vectors` for combined layers."""
    dtype: DType
    advance: Callable[[float], None]
    """Called with how many rows are written."""

    @property
    def widths(self) -> dict[str, int]:
        return {name: gather.recipe.width(1) for name, gather in self.columns.items()}

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK_VALUES // sum(self.widths.values()))

    def blocks(self, rows: Ints) -> Iterator[Ints]:
        return (rows[start : start + self.block_rows] for start in range(0, len(rows), self.block_rows))

    def read(self, column: str, rows: Ints) -> Floats:
        values = self.columns[column](rows[:, None])
        values[~self.view.whole.valid[rows]] = 0  # also when they are transformed
        self.advance(len(rows) / len(self.columns))
        return values

    def read_stored(self, column: str, rows: Ints) -> Stored:
        """In `dtype`."""
        values = self.read(column, rows)
        if self.dtype == "float32":
            return values
        if not narrow(values, out := np.empty(values.shape, self.dtype), np.arange(len(rows))):
            raise InputError(
                f"{column} reaches {np.abs(values).max():.3g}, and float16 ends at 65504. Use --dtype float32."
            )
        return out

    def by_record(self, rows: Ints) -> Iterator[tuple[int, Ints]]:
        """Every record that has some of `rows`, and those."""
        records, firsts = np.unique(self.view.whole.places[0][rows], return_index=True)
        return zip(records.tolist(), np.split(rows, firsts[1:]), strict=False)
