"""Pool spans of token vectors into one vector each."""

import numpy as np

from .arrays import Floats, Ints, aligned
from .jit import kernel


def pool(states: Floats, starts: Ints, stops: Ints, *, maximum: bool = False) -> Floats:
    """Return the mean, or the maximum, of states[starts[i]:stops[i]] for each span i. No span may be empty."""
    if len(starts) != len(stops) or ((starts < 0) | (starts >= stops) | (stops > len(states))).any():
        raise ValueError("a span is empty or lies outside the batch")
    out = aligned((len(starts), states.shape[1]), np.float32)
    _pool(states, starts, stops, maximum, out)
    return out


@kernel
def _pool(states: Floats, starts: Ints, stops: Ints, maximum: bool, out: Floats) -> None:
    for i in range(len(starts)):
        row, first = out[i], states[starts[i]]
        for j in range(len(row)):
            row[j] = first[j]
        for t in range(starts[i] + 1, stops[i]):
            token = states[t]
            for j in range(len(row)):  # a maximum could hide NaN or -inf, so the sum stands in for it then
                total = row[j] + token[j]
                row[j] = max(row[j], token[j]) if maximum and np.isfinite(total) else total
        count = np.float32(stops[i] - starts[i])
        if count > 1 and not maximum:
            for j in range(len(row)):
                row[j] /= count
