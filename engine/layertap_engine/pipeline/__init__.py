"""Turn a corpus into a store: plan it, compute its parts, and commit them. Begin with `run.py`.

The work is divided at four sizes. No division depends on the number of threads, so no byte of the store does.

- A part is a file of the store. It is computed and committed as a whole.
- A block is some of a part's records, which are read and tokenized together.
- A chunk is some of a block's rows, which are computed and written together.
- A batch is the input to one call of the model. A chunk has one or more.
"""
