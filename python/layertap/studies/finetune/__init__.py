"""Fine-tune a model, with or without its position embeddings."""
