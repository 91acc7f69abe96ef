"""Turn a store's rows into examples for a probe, and into shuffled batches for training."""
