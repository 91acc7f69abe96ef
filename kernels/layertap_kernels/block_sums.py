"""Compute a checksum for each 16 kB block of some bytes.

xxhash's binding holds the GIL on inputs of this size, so it could not check some data while other data is in use.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .jit import kernel

BLOCK = 16 << 10
_WORDS = BLOCK // 8
_KEYS = np.arange(1, _WORDS + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def block_sums(data: memoryview) -> NDArray[np.uint64]:
    """Return each block's NH hash (Black et al., 1999): Σ low(wᵢ + kᵢ) · high(wᵢ + kᵢ) mod 2⁶⁴, over its 64-bit words.

    low and high are the two halves of a word. A short last block is padded with zeros.
    """
    whole = len(data) // BLOCK
    sums = np.empty(-(-len(data) // BLOCK), np.uint64)
    last = bytes(data[whole * BLOCK :]).ljust(BLOCK * (len(sums) - whole), b"\0")
    for own, out in ((data[: whole * BLOCK], sums[:whole]), (memoryview(last), sums[whole:])):
        if len(out):
            words = np.require(np.frombuffer(own, "<u8"), requirements="A")
            words.flags.writeable = False  # Numba would compile the kernel again for writable arrays
            _sum_blocks(words, _KEYS, out)
    return sums


@kernel
def _sum_blocks(words: NDArray[Any], keys: NDArray[Any], out: NDArray[Any]) -> None:
    for number in range(len(out)):
        block, total = words[number * _WORDS : (number + 1) * _WORDS], np.uint64(0)
        for i in range(len(block)):
            keyed = block[i] + keys[i]
            total += (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> np.uint64(32))
        out[number] = total
