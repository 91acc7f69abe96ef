"""Show and prune what layertap keeps between runs."""
