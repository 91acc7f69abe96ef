"""Run a model over texts."""
