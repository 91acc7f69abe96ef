"""The store on disk and in memory. docs/store.md describes the format."""
