"""Turn one input's queries and keys into attention maps, and those into a few numbers for each head."""

import math

import numpy as np

from layertap_engine.models.attention import SelfAttention
from layertap_kernels.arrays import Bools, Doubles, Floats, Ints
from .results import PATTERNS

MEASURES = ("special", "first", "itself", "previous", "following", "segment", "distance", "entropy")
STRIPE_LIFT, BLOCK_LIFT = 0.25, 0.5
_FLOOR = -80.0
"""Lower scores give a weight of nothing, and would give slow subnormal numbers."""


class InputProfiler:
    """For one input. All measures but the entropy are weighted sums of a map, so one product gives them."""

    def __init__(self, special: Bools, segments: Ints) -> None:
        places = np.arange(count := len(special))
        gaps, same_text = places - places[:, None], segments == segments[:, None]
        sinks = special if special.any() else places == 0
        weights = [special, places == 0, gaps == 0, gaps == -1, gaps == 1, same_text, abs(gaps)]
        weights += [sinks, (abs(gaps) <= 1) & ~sinks, same_text & ~sinks]  # for the patterns
        self._weights = np.stack(
            [np.broadcast_to(one, gaps.shape).ravel() for one in weights], axis=1, dtype=np.float32
        )
        self._count, self._gaps = count, gaps
        self._biases: dict[SelfAttention, tuple[Floats, Doubles]] = {}

    def _bias(self, attention: SelfAttention) -> tuple[Floats, Doubles]:
        """What is added to the scores, and the masses of uniform attention over the keys that can be seen."""
        if attention not in self._biases:
            visible = np.isfinite((bias := attention.bias(self._gaps))[:1])
            uniform = (visible / visible.sum(axis=2, keepdims=True)).astype(np.float32)
            self._biases[attention] = bias, self._sums(uniform)[0] / self._count
        return self._biases[attention]

    def __call__(self, query: Floats, key: Floats, attention: SelfAttention) -> tuple[Floats, Doubles, Ints]:
        """For each head of one block: its map, the sums of the `MEASURES` over all tokens, and its pattern."""
        query, key = (one.reshape(self._count, -1, attention.head_width).transpose(1, 0, 2) for one in (query, key))
        (bias, uniform), key = self._bias(attention), key.repeat(attention.heads // attention.key_heads, axis=0)
        scores = query @ key.mT * np.float32(attention.scale) + bias
        scores -= scores.max(axis=2, keepdims=True)
        maps = np.exp(np.maximum(scores, _FLOOR, out=scores)) * (scores > _FLOOR)
        maps /= (totals := maps.sum(axis=2, keepdims=True))
        entropy = (np.log(totals[:, :, 0]) - np.vecdot(maps, scores)).sum(axis=1, dtype=np.float64) / math.log(2)
        sums = self._sums(maps)
        return maps, np.column_stack([sums[:, :-3], entropy]), self._patterns(sums / self._count, uniform)

    def _sums(self, maps: Floats) -> Doubles:
        return (maps.reshape(len(maps), -1) @ self._weights).astype(np.float64)

    def _patterns(self, masses: Doubles, uniform: Doubles) -> Ints:
        """A mass's lift is 0 if it is that of uniform attention, and 1 if it is everything."""

        def shares(mass: Doubles) -> Doubles:
            sinks, band, inside = mass[..., -3], mass[..., -2], mass[..., -1]
            return np.stack([sinks, band, inside / np.maximum(1 - sinks, 1e-6)], axis=-1)

        usual = shares(uniform)
        lifts = (shares(masses) - usual) / np.where(usual < 0.999, 1 - usual, np.inf)
        vertical, diagonal, block = (lifts >= [STRIPE_LIFT, STRIPE_LIFT, BLOCK_LIFT]).T
        names = "both", "vertical", "diagonal", "block"
        found = [vertical & diagonal, vertical, diagonal, block]
        return np.select(found, list(map(PATTERNS.index, names)), PATTERNS.index("heterogeneous"))
