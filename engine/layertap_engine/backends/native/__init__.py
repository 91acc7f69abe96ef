"""int16 matrix products, on our own kernels."""
