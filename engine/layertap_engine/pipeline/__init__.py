"""Plan a store, then compute its missing parts."""
