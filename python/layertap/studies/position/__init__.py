"""Where a model keeps word order: in its layers, in its position embeddings, and in detecting a moved word."""
