"""Online code length (Voita and Titov 2020)."""

import math
from itertools import pairwise

import numpy as np

from layertap.analysis.results import CodeLength
from layertap_kernels.arrays import Ints
from .architecture import Architecture
from .classify import Labelled, ProbeTrainer

PERCENTAGES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100)


def code_length(
    trainer: ProbeTrainer, train: Labelled, dev: Labelled, records: Ints, shape: Architecture | None
) -> CodeLength:
    """The first block is sent in a uniform code, and each later one by a probe trained on all before it.

    Records are sent in a seeded random order.
    """
    owners = np.unique(records, return_inverse=True)[1]
    order = np.argsort(np.random.default_rng(trainer.seed).permutation(owners.max() + 1)[owners], kind="stable")
    cuts = sorted({max(1, int(len(order) * percentage / 100)) for percentage in PERCENTAGES})
    uniform = math.log2(trainer.classes)
    bits = cuts[0] * uniform
    for sent, stop in pairwise(cuts):
        classifier = trainer.fit(train.take(np.sort(order[:sent])), dev, shape)
        bits += float(classifier.score(train.take(np.sort(order[sent:stop]))).bits.sum())
    trainer.tick(1)
    return CodeLength(bits, len(order) * uniform / bits)
