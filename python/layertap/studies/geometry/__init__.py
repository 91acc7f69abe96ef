"""The shape of the vectors: `geometry` for one store, and `compare` for two."""
