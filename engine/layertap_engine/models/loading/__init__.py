"""Find a model's files, and load them."""
