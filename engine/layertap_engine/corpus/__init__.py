"""Read a corpus as records and their words."""
