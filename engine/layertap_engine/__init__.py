"""The core: records, then tokens, then packed batches, then pooled rows, then part files. Private to layertap."""
