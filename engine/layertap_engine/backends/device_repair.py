"""On a GPU, run each input that has a token at risk a second time, in float32.

The whole input runs again, and not only the token's neighbours, since the device has kept nothing of the first pass.
"""

import numpy as np

from layertap_engine.tokenize.batch import PackedBatch
from layertap_kernels.arrays import Bools, Floats, Ints, Stored
from layertap_kernels.half import narrow, widen
from layertap_kernels.moments import shifted_sums
from layertap_kernels.ragged import owners
from .device import Outputs, Results, Runner
from .protocol import Backend
from .risk import RepairRule


class RepairingRunner:
    """A `Runner` that runs a batch on `half`, which watches for tokens at risk, and then their inputs on `exact`."""

    def __init__(self, half: Runner, exact: Backend, repair: RepairRule, *, causal: bool) -> None:
        self.name, self.packed = half.name, half.packed
        self._half, self._exact, self._repair, self._causal = half, exact, repair, causal

    def __call__(self, batch: PackedBatch, whole: Ints, partials: Ints) -> Outputs:
        outputs = self._half(batch, whole, partials)
        excess = self._repair.excess(batch, outputs.readings, causal=self._causal)
        again, is_again = batch.inputs(np.unique(owners(np.diff(batch.offsets))[excess > 1]))
        if not is_again.any():
            return outputs
        new_span = np.cumsum(is_again) - 1
        taps = iter(self._exact.run(again))
        for results in outputs.results:
            for tap in range(len(results.partials)):
                new = next(taps)
                results.partials[tap, is_again[partials]] = new[new_span[partials[is_again[partials]]]]
                _replace_rows(results, tap, is_again[whole], new[new_span[whole[is_again[whole]]]])
        return outputs._replace(recomputed=len(again.ids))


def _replace_rows(results: Results, tap: int, is_replaced: Bools, new: Floats) -> None:
    """Put `new` in place of some of a tap's whole rows, and correct the tap's statistics to match."""
    if results.vectors is None:
        return
    vectors, sums = results.vectors[tap], results.sums[tap]

    def sums_of(stored: Stored) -> Floats:
        rows = np.empty(stored.shape, np.float32)
        widen(stored, rows)
        return shifted_sums(rows, sums[0].astype(np.float64))[1].astype(np.float32)

    before = sums_of(vectors[is_replaced])
    narrow(new, vectors, np.flatnonzero(is_replaced))
    with np.errstate(all="ignore"):  # the caller looks for values that are not finite
        sums[1:] += sums_of(vectors[is_replaced]) - before
        results.norms[tap, is_replaced] = np.linalg.norm(new, axis=1)
