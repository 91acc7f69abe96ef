"""Turn a store's rows into examples for a probe."""
