"""Average linkage, which leaves a common sense whole beside a rare one. All rows are unit vectors."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import ClusterNode, linkage, to_tree
from scipy.spatial.distance import squareform

from layertap_kernels.arrays import Floats, Ints
from layertap_kernels.cosines import unit_rows
from .silhouette import NOISE


def linkage_splits(units: Floats, most: int, smallest: float) -> Iterator[Ints]:
    """Labels for 2, 3, ... `most` clusters, from the top of the tree down.

    A branch of under `smallest` rows is no cluster. Each row joins the nearest of the others.
    """
    if len(units) < 2:
        return
    distances = squareform(np.maximum(1 - units @ units.T, 0), checks=False)
    branches, settled = [to_tree(linkage(distances, "average"))], list[ClusterNode]()
    while branches and len(branches) + len(settled) < most:
        branches.sort(key=lambda branch: branch.dist)
        top = branches.pop()
        large = [child for child in (top.left, top.right) if top.dist > NOISE and child.count >= smallest]
        branches += large
        settled += [] if large else [top]
        if len(large) == 2:
            centres = unit_rows(np.array([units[one.pre_order()].sum(axis=0) for one in branches + settled]))
            labels = (units @ centres.T).argmax(axis=1)
            if len(np.unique(labels)) == len(centres):
                yield labels
