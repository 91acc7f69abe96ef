"""Numba kernels: arrays in, arrays out. Private to layertap.

Every kernel is serial and releases the GIL, so that the caller's threads supply the parallelism.
Numba's own thread pools break under fork and under concurrent calls.
"""
