import numpy as np
import pytest

from layertap_engine.store.checks import PageSums
from layertap_kernels.block_sums import BLOCK, block_sums

DATA = np.random.default_rng(0).bytes(3 * BLOCK + 77)


def by_definition(data):
    sums = []
    for start in range(0, len(data), BLOCK):
        words = np.frombuffer(data[start : start + BLOCK].ljust(BLOCK, b"\0"), "<u8").tolist()
        keyed = [(word + number * 0x9E3779B97F4A7C15) % 2**64 for number, word in enumerate(words, 1)]
        sums.append(sum((one % 2**32) * (one >> 32) for one in keyed) % 2**64)
    return sums


@pytest.mark.parametrize("own", [slice(0), slice(BLOCK), slice(3, None)])
def test_sums_equal_their_definition(own):
    assert block_sums(memoryview(DATA)[own]).tolist() == by_definition(DATA[own])


@pytest.mark.parametrize("step", [5, BLOCK, BLOCK + 5])
def test_streamed_equals_whole(step):
    streamed = PageSums()
    for start in range(0, len(DATA), step):
        streamed.update(memoryview(DATA)[start : start + step])
    assert np.frombuffer(streamed.digest(), "<u8").tolist() == by_definition(DATA)
