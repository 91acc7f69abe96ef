"""Numba kernels, which take arrays and return arrays. This package is private to layertap.

Every kernel is serial and releases the GIL, so that threads supply the parallelism. Numba's own thread pools break
under fork and under concurrent calls. Kernels allocate nothing and check few bounds, so most have a Python wrapper that
checks the shapes and allocates the output. The wrappers of the forward pass take a `Program`, and record a step in it.
"""
