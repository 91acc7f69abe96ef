"""Turn records into tokens, windows, rows and packed batches."""
