"""Draw random subsets of a store's rows, in bounded memory. A subset depends on the seed, and not on the parts."""

from collections.abc import Iterable

import numpy as np

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import places
from .view import View
from .vocabulary import SCAN_ROWS


def sample_groups(blocks: Iterable[tuple[Ints, Ints]], size: int, seed: int) -> tuple[Ints, Ints]:
    """Sample up to `size` rows of each group, from `blocks` of row numbers and their groups.

    Returns the sampled rows in order, and their groups. Every row draws a random number, and each group keeps the rows
    that drew the lowest.
    """
    rng = np.random.default_rng(seed)
    rows, groups, draws = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    for new_rows, new_groups in blocks:
        rows, groups = np.append(rows, new_rows), np.append(groups, new_groups)
        draws = np.append(draws, rng.random(len(new_rows)))
        by_group_and_draw = np.lexsort((draws, groups))
        rank_in_group = places(np.bincount(groups))
        kept = np.sort(by_group_and_draw[rank_in_group < size])
        rows, groups, draws = rows[kept], groups[kept], draws[kept]
    return rows, groups


def sample_rows(view: View, size: int, seed: int) -> Ints:
    """Sample up to `size` of a view's valid rows, and return their numbers in the whole store, in order."""
    in_one_group = ((rows, np.zeros_like(rows)) for rows, _ in view.walk([], SCAN_ROWS))
    return sample_groups(in_one_group, size, seed)[0]
