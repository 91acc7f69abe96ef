"""Where files lie: on a disk, or behind a URL."""
