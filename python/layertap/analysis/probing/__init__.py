"""Train probes and score them. `layertap.probe` and `layertap.position` both use this package.

task.py       what a probe predicts: classes or measurements
inputs.py     what a probe reads: standardised vectors or words, in batches
train.py      trains a list of probes in every fold, and joins their predictions. Start reading here.
classify.py   trains and tests one classifier, which linear.py or networks.py supplies
search.py     tries several MLPs, and keeps the best
descent.py    the training loop, with early stopping
ridge.py      regression
scores.py     predictions, entropies and confidence intervals
"""
