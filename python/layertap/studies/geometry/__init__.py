"""The geometry of the vectors: `geometry` measures one store, and `compare` sets two side by side."""
