"""Cluster a sample of a word's occurrences, and choose the number of clusters.

Throughout, `units` is a matrix with a unit vector for each occurrence, and a split gives each of them a cluster.
docs/senses.md explains the thresholds.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import unit_rows

_MAX_CLUSTERS = 8
_MIN_SHARE, _MIN_ROWS = 0.02, 3
"""Every cluster needs both this share of the sample and this many occurrences."""
_BRANCH_SHARE, _BRANCH_ROWS = 0.05, 15
"""In linkage, a cluster also needs one of these two. Smaller branches of the tree are mostly set phrases."""
_CLEAR_SILHOUETTE = 0.2
"""A split is kept if its silhouette reaches this."""
_WEAK_SILHOUETTE, _DISTANT_CENTRES = 0.1, 0.8
"""In linkage, a split is also kept at the weak silhouette, if two centres have a cosine below the second number."""
_NEARLY_BEST = 0.85
"""In linkage, a split into fewer clusters wins if its silhouette is this share of the best."""
_SIMILAR_SUBSTITUTES = 0.6
"""Clusters are one sense if every two of them have mean substitutes with this cosine or more."""
_ROUNDING_ERROR = 1e-5
"""Cosine distances below this count as zero."""
_KMEANS_RUNS, _KMEANS_ITERATIONS = 10, 50


@dataclass(frozen=True, eq=False)
class Clustering:
    labels: Ints
    """The cluster of each occurrence in the sample. Clusters are numbered from the largest."""
    centres: Floats
    scale: Floats
    """A factor for each dimension. The centres are those of the scaled vectors."""
    silhouette: float | None
    """The silhouette of the chosen split, even if it was too weak to keep. It is None if no split was possible."""

    @classmethod
    def of(cls, units: Floats, labels: Ints, silhouette: float | None, scale: Floats) -> Self:
        """Renumber the clusters by size, and find their centres."""
        order = np.argsort(-np.bincount(labels), kind="stable")
        centres = unit_rows(_cluster_sums(unit_rows(units * scale), labels, len(order))[order])
        return cls(np.argsort(order)[labels], centres, scale, silhouette)

    def merged(self, units: Floats) -> Self:
        """Return this clustering with every occurrence in one cluster."""
        return self.of(units, np.zeros_like(self.labels), self.silhouette, self.scale)

    def cosines(self, units: Floats) -> Floats:
        """Return the cosine of each row with each centre, as (rows, centres)."""
        return np.asarray(unit_rows(units * self.scale) @ self.centres.T)


def by_kmeans(units: Floats, count: int | None, seed: int) -> Clustering:
    """Cluster by spherical k-means. Without a `count`, the best silhouette wins, and a weak one gives one cluster."""
    if count:
        splits = _kmeans_splits(units, [count], 1, seed)
    else:
        splits = _kmeans_splits(units, range(2, _MAX_CLUSTERS + 1), _min_cluster_size(units), seed)
    labels, score = _choose_split(units, list(splits))
    clustering = Clustering.of(units, labels, score, np.ones(units.shape[1], np.float32))
    if not count and (score or 0) < _CLEAR_SILHOUETTE:
        return clustering.merged(units)
    return replace(clustering, labels=clustering.cosines(units).argmax(axis=1))


def by_linkage(units: Floats, count: int | None) -> Clustering:
    """Cluster by average linkage, which leaves a common sense whole beside a rare one."""
    scale = _inverse_deviations(units)
    labels, score = _cut_tree(unit_rows(units * scale), count)
    clustering = Clustering.of(units, labels, score, scale)
    has_distant_centres = (clustering.centres @ clustering.centres.T).min() < _DISTANT_CENTRES
    threshold = _WEAK_SILHOUETTE if has_distant_centres else _CLEAR_SILHOUETTE
    return clustering if count or (score or 0) >= threshold else clustering.merged(units)


def by_substitutes(units: Floats, substitutes: Floats, count: int | None) -> Clustering:
    """Cluster the `substitutes` by average linkage. The `units` give centres, for occurrences outside the sample."""
    labels, score = _cut_tree(substitutes, count)
    clustering = Clustering.of(units, labels, score, _inverse_deviations(units))
    mean_substitutes = unit_rows(_cluster_sums(substitutes, labels, labels.max() + 1))
    are_distinct = (mean_substitutes @ mean_substitutes.T).min() < _SIMILAR_SUBSTITUTES
    return clustering if count or are_distinct else clustering.merged(units)


def _min_cluster_size(units: Floats) -> float:
    return max(_MIN_ROWS, _MIN_SHARE * len(units))


def _inverse_deviations(units: Floats) -> Floats:
    """Return the factors that give each dimension the same standard deviation.

    Unlike a z-score, this leaves the mean in. Without it a common sense would have no direction, and would be split.
    """
    floor = 1e-3 * units.shape[1] ** -0.5  # a thousandth of a unit vector's typical value
    return np.asarray(1 / (units.std(axis=0) + floor), np.float32)


def _cluster_sums(units: Floats, labels: Ints, count: int) -> Floats:
    """Return the sum of each cluster's rows, as (count, width)."""
    membership = labels == np.arange(count)[:, None]
    return np.asarray(membership.astype(np.float32) @ units)


def _choose_split(units: Floats, splits: list[Ints], tolerance: float = 1) -> tuple[Ints, float | None]:
    """Return the first split whose silhouette is at least `tolerance` times the best, and that silhouette.

    If there is no split, return one cluster.
    """
    if not splits:
        return np.zeros(len(units), np.int64), None
    scores = np.array([silhouette(units, labels) for labels in splits])
    threshold = min(scores.max(), tolerance * scores.max())  # the best may be negative
    first = int(np.argmax(scores >= threshold))
    return splits[first], float(scores[first])


def silhouette(units: Floats, labels: Ints) -> float:
    """Return the mean silhouette under cosine distance.

    A row's mean distance to a cluster follows from that cluster's sum. So, unlike scikit-learn's, this visits no pairs.
    """
    sizes = np.bincount(labels)
    rows = np.arange(len(units))
    total_distances: Doubles = sizes - units @ _cluster_sums(units, labels, len(sizes)).T  # (rows, clusters)
    to_own = total_distances[rows, labels] / np.maximum(sizes[labels] - 1, 1)
    total_distances[rows, labels] = np.inf
    to_nearest_other = (total_distances / sizes).min(axis=1)
    scores = (to_nearest_other - to_own) / np.maximum(np.maximum(to_own, to_nearest_other), _ROUNDING_ERROR)
    return float(np.mean(np.where(sizes[labels] > 1, scores, 0)))


def _cut_tree(units: Floats, count: int | None) -> tuple[Ints, float | None]:
    """Return the split that average linkage gives, and its silhouette."""
    usual_size = max(_min_cluster_size(units), min(_BRANCH_SHARE * len(units), _BRANCH_ROWS))
    if not count:
        return _choose_split(units, list(_linkage_splits(units, _MAX_CLUSTERS, usual_size)), _NEARLY_BEST)
    for min_size in (usual_size, _MIN_ROWS, 1):  # allow ever smaller clusters, until there are enough
        for labels in _linkage_splits(units, count, min_size):
            if labels.max() + 1 == count:
                return _choose_split(units, [labels])
    return _choose_split(units, [])


class _Branch(NamedTuple):
    """A node of SciPy's linkage matrix. SciPy's own `to_tree` takes longer than the linkage does."""

    tree: Doubles
    """A row for each merge: its two nodes, their distance and its size. Nodes number the leaves first."""
    node: int
    rows: Ints
    """The rows under this node, from left to right."""

    @property
    def width(self) -> float:
        return float(self._merge(self.node)[2]) if len(self.rows) > 1 else 0.0

    def children(self) -> list["_Branch"]:
        left, right = map(int, self._merge(self.node)[:2])
        size = int(self._merge(left)[3]) if left > len(self.tree) else 1
        return [_Branch(self.tree, left, self.rows[:size]), _Branch(self.tree, right, self.rows[size:])]

    def _merge(self, node: int) -> Doubles:
        return np.asarray(self.tree[node - len(self.tree) - 1])


def _linkage_splits(units: Floats, max_clusters: int, min_size: float) -> Iterator[Ints]:
    """Yield splits into 2, 3, ... `max_clusters` clusters, by going down the tree from its top.

    A branch of fewer than `min_size` rows does not count as a cluster. Every row joins the cluster with the nearest
    centre.
    """
    if len(units) < 2:
        return
    distances = squareform(np.maximum(1 - units @ units.T, 0), checks=False)
    tree = linkage(distances, "average")
    branches = [_Branch(tree, 2 * len(tree), leaves_list(tree))]
    indivisible: list[_Branch] = []
    while branches and len(branches) + len(indivisible) < max_clusters:
        branches.sort(key=lambda branch: branch.width)
        widest = branches.pop()
        children = widest.children() if widest.width > _ROUNDING_ERROR else []
        large_children = [child for child in children if len(child.rows) >= min_size]
        branches += large_children
        if not large_children:
            indivisible.append(widest)
        elif len(large_children) == 2:
            sums = [units[cluster.rows].sum(axis=0) for cluster in branches + indivisible]
            centres = unit_rows(np.array(sums))
            labels = (units @ centres.T).argmax(axis=1)
            if len(np.unique(labels)) == len(centres):
                yield labels


def _kmeans_splits(units: Floats, counts: Iterable[int], min_size: float, seed: int) -> Iterator[Ints]:
    """Yield a split for each number of clusters at which every cluster can have `min_size` rows."""
    reduced = _reduce_dimensions(units)
    for count in counts:
        if 1 < count <= len(units) / min_size:
            labels = _best_kmeans_run(reduced, count, min_size, seed)
            if labels is not None:
                yield labels


def _reduce_dimensions(units: Floats) -> Floats:
    """Return rows with the same lengths and angles, in no more dimensions than there are rows."""
    if len(units) >= units.shape[1]:
        return units
    return np.array(np.linalg.qr(units.T, "r"), np.float32).T.copy()


def _best_kmeans_run(units: Floats, count: int, min_size: float, seed: int) -> Ints | None:
    """Return the tightest split of several runs, among those whose clusters all have `min_size` rows, or None."""
    rng = np.random.default_rng([seed, count])
    best_labels, best_tightness = None, -np.inf
    for _ in range(_KMEANS_RUNS):
        centres = _initial_centres(units, count, rng)
        if centres is None:
            return None
        labels = np.full(len(units), -1)
        for _ in range(_KMEANS_ITERATIONS):
            previous = labels
            labels = (units @ centres.T).argmax(axis=1)
            sums = _cluster_sums(units, labels, count)
            centres = unit_rows(sums)
            if np.array_equal(previous, labels):
                break
        tightness = np.linalg.norm(sums, axis=1).sum()  # the sum of every row's cosine with its centre
        if tightness > best_tightness and np.bincount(labels, minlength=count).min() >= min_size:
            best_labels, best_tightness = labels, tightness
    return best_labels


def _initial_centres(units: Floats, count: int, rng: np.random.Generator) -> Floats | None:
    """Draw centres as k-means++ does. Return None if there are fewer than `count` distinct rows."""
    chosen = [int(rng.integers(len(units)))]
    distances = np.full(len(units), 2.0)  # from each row to the nearest chosen one
    while len(chosen) < count:
        distances = np.minimum(distances, 1 - units @ units[chosen[-1]])
        distances[distances < _ROUNDING_ERROR] = 0
        if not distances.any():
            return None
        chosen.append(rng.choice(len(units), p=distances / distances.sum()))
    return units[chosen]
