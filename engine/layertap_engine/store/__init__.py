"""The store, on disk and in memory. docs/design/store.md describes its format.

To follow `extract`, read `writing`. To follow a reader, read `contents` and then `folder`.
"""
