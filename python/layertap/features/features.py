"""`layertap.Features`: a probe's examples as arrays, as batches, or as a torch dataset."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap_engine.config.choices import check_whole
from layertap_engine.system.cpus import usable_threads
from layertap_engine.system.errors import InputError, require
from layertap_kernels.arrays import Floats, Ints
from .examples import Examples
from .gather import Gatherer
from .sampler import shuffled_windows

Labels = NDArray[Any]


class Features:
    """Examples for a probe, from `Store.features`. Unpack it as `X, y`, or stream it with `batches` or `dataset`.

    No vector is read until one of those asks for it.
    """

    def __init__(self, gather: Gatherer, examples: Examples) -> None:
        self._gather, self._examples = gather, examples

    def __getitem__(self, which: int) -> Any:
        return getattr(self, ("X", "y")[which])

    def __iter__(self) -> Iterator[Any]:
        return iter((self.X, self.y))

    def __repr__(self) -> str:
        return f"<Features: {self.shape[0]:,} examples of width {self.shape[1]:,}>"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of `X`, which is known without reading it."""
        return len(self._examples), self._gather.recipe.width(self._examples.rows.shape[1])

    @cached_property
    def X(self) -> Floats:
        """The features, as a float32 array with a row for each example."""
        return self._gather(self._examples.rows, usable_threads())

    @cached_property
    def y(self) -> Labels | None:
        """The labels, as strings or numbers. It is None if there is no target."""
        labels = self._examples.labels
        return None if labels is None else self.classes[class_numbers(labels)[1]]

    @cached_property
    def classes(self) -> Labels:
        """The distinct labels, sorted."""
        if (labels := self._examples.labels) is None:
            raise InputError("These features have no labels. Give features() a target.")
        return np.array(class_numbers(labels)[0].to_pylist())

    @property
    def row_numbers(self) -> Ints:
        """Each example's index in the store's `rows`. That is the word, an arc's dependent, or a pair's first row."""
        return np.searchsorted(self._gather.view.numbers, self._examples.rows[:, 0])

    @property
    def missing_heads(self) -> int:
        """How many arcs were left out because their head is not given, not stored or has no tokens."""
        return self._examples.missing_heads

    def batches(self, size: int = 4096, *, seed: int | None = 0) -> Iterator[tuple[Floats, Labels | None]]:
        """Yield every example once, in batches `X, y` of `size` examples, in bounded memory.

        The `seed` fixes the shuffle, so give each epoch another. With None, the examples come in order.
        """
        check_whole("size", size)
        count, width = self.shape
        windows: Iterator[Ints]
        if seed is None:
            windows = (np.arange(start, min(start + size, count)) for start in range(0, count, size))
        else:
            windows = shuffled_windows(count, width, size, np.random.default_rng(check_whole("seed", seed, 0)))
        return (batch for window in windows for batch in self._batches_of(window, size))

    def dataset(self, classes: Sequence[Any] | Labels | None = None) -> Any:
        """Return a `torch.utils.data.Dataset` of `(features, class number)`, or of features alone without a target.

        A class number is an index into `classes`, which by default is `self.classes`. Give every split the same list.
        Floating-point labels stay as they are.
        """
        require("torch", "A Dataset is a part of torch", "torch")
        from .torch_dataset import FeatureDataset

        targets = self.y
        if targets is not None and (classes is not None or targets.dtype.kind != "f"):
            number_of = {label: number for number, label in enumerate(self.classes if classes is None else classes)}
            if strays := [label for label in self.classes.tolist() if label not in number_of]:
                raise InputError(f"The label {strays[0]!r} is not in `classes`. Give the labels of all splits.")
            numbers = np.array([number_of[label] for label in self.classes], np.int64)
            targets = numbers[np.searchsorted(self.classes, targets)]
        gather = Gatherer(self._gather.view, self._gather.layers, self._gather.recipe, scattered=True)
        return FeatureDataset(gather, self._examples.rows, targets)

    def _batches_of(self, window: Ints, size: int) -> Iterator[tuple[Floats, Labels | None]]:
        """Read the examples of one `window` together, and yield them in batches."""
        values = self._gather(self._examples.rows[window])
        for start in range(0, len(window), size):
            batch = slice(start, start + size)
            yield values[batch], None if self.y is None else self.y[window[batch]]


def class_numbers(labels: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, Ints]:
    """Return the distinct labels in sorted order, and each label's index among them."""
    classes = pc.unique(labels).sort()
    return classes, np.asarray(pc.index_in(labels, classes), np.int64)
