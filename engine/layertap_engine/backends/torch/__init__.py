"""The forward pass on torch tensors."""
