"""The public face of a store."""
