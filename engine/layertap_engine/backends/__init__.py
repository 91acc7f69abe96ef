"""The back ends, each of which runs the forward pass of models/forward.py in its own way."""
