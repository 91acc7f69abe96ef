"""Seeded samples of a store's rows, in bounded memory. They do not depend on how the store is cut into parts."""

from collections.abc import Iterable

import numpy as np

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import places
from .view import View
from .vocabulary import LABEL_ROWS


def sample_groups(blocks: Iterable[tuple[Ints, Ints]], size: int, seed: int) -> tuple[Ints, Ints]:
    """From blocks of rows and their groups: up to `size` rows of each group, in order, and their groups.

    Every row draws a number, and a group keeps the rows that drew the lowest.
    """
    chance = np.random.default_rng(seed)
    rows, groups, draws = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    for new_rows, new_groups in blocks:
        rows, groups = np.append(rows, new_rows), np.append(groups, new_groups)
        draws = np.append(draws, chance.random(len(new_rows)))
        kept = np.sort(np.lexsort((draws, groups))[places(np.bincount(groups)) < size])
        rows, groups, draws = rows[kept], groups[kept], draws[kept]
    return rows, groups


def sample_rows(view: View, size: int, seed: int) -> Ints:
    """Up to `size` valid rows, in order."""
    return sample_groups(((rows, np.zeros_like(rows)) for rows, _ in view.walk([], LABEL_ROWS)), size, seed)[0]
