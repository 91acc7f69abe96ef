"""Access to files, whether they are on a disk or behind a URL."""
