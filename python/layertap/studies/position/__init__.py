"""Find where a model keeps word order, by one of three studies.

position.py     chooses the study, and probes a store for absolute position
embeddings.py   compares position embeddings
reordering.py   builds the task of finding a moved word, for which pointer.py trains the networks
"""
