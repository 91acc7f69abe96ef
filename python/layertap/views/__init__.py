"""Read a store's rows and vectors: select, transform, sample."""
