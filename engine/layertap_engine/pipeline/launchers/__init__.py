"""Where a store's parts are computed: in this machine's processes, or on Ray."""
