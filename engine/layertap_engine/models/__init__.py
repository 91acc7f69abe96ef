"""Find a model, read its weights, and describe its forward pass."""
