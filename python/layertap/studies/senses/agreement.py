"""How far clusters agree with true senses."""

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from layertap_kernels.arrays import Ints


def agreement(clusters: Ints, truth: Ints) -> tuple[float, float]:
    """The adjusted Rand index, and the B-cubed F score. An occurrence whose sense is negative has none."""
    clusters, truth = clusters[truth >= 0], truth[truth >= 0]
    shared = contingency_matrix(clusters, truth).astype(np.float64)
    precision, recall = (np.sum(shared**2 / shared.sum(axis=axis, keepdims=True)) / len(truth) for axis in (1, 0))
    return float(adjusted_rand_score(clusters, truth)), float(2 * precision * recall / (precision + recall))
