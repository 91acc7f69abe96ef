"""Files, JSON, progress and charts."""
