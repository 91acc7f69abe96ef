"""`layertap.Vectorizer`. Importing this needs scikit-learn."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from layertap.encoder import Encoder
from layertap.featurizing.gather import Gatherer, recipe_for
from layertap.store import view_of
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.extras import require
from layertap_engine.options import DEFAULT_MODEL, Combine, Device, Layers, Long, Pool, Precision, Special
from layertap_kernels.arrays import Floats

_base = require("sklearn.base", "Vectorizer is a scikit-learn transformer", "sklearn")


class Vectorizer(_base.TransformerMixin, _base.BaseEstimator):  # type: ignore[misc, name-defined]
    """A scikit-learn transformer that gives one vector for each text. The keywords are those of `extract`.

    It learns nothing. The model is loaded on first use, and is not pickled.
    """

    def __init__(
        self,
        model: PathLike = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        layers: Layers = -1,
        combine: Combine = "concat",
        pool: Pool = "mean",
        special: Special = "drop",
        long: Long = "window",
        max_length: int | None = None,
        precision: Precision = "fast",
        device: Device = "auto",
        threads: int | None = None,
    ) -> None:
        self.model, self.revision, self.layers, self.combine = model, revision, layers, combine
        self.pool, self.special, self.long, self.max_length = pool, special, long, max_length
        self.precision, self.device, self.threads = precision, device, threads

    def fit(self, X: object = None, y: object = None) -> Self:
        return self

    def transform(self, X: Iterable[Any]) -> Floats:
        """`X` holds strings or lists of words. A text with no tokens gives zeros."""
        if isinstance(X, str):
            raise InputError("transform() takes many texts, and this is one. Put it in a list.")
        if isinstance(X, np.ndarray) and X.shape[1:] == (1,):  # a column, as a ColumnTransformer hands it over
            X = X[:, 0]
        view = view_of(self._encoder().encode(X))
        layers = view.resolve_in_order(self.layers)
        return Gatherer(view, layers, recipe_for(view, layers, {}, self.combine))(np.arange(len(view))[:, None])

    def batcher(self, params: object, batch: Iterable[Sequence[str | bytes]]) -> Floats:
        """The function that SentEval asks for: lists of words in, (batch, width) out."""
        return self.transform([[word.decode() if isinstance(word, bytes) else word for word in one] for one in batch])

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        return np.array([f"vectorizer{dim}" for dim in range(self.transform([""]).shape[1])], object)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loaded"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string, tags.input_tags.two_d_array = False, True, False
        return tags

    def _encoder(self) -> Encoder:
        keywords = {name: value for name, value in self.get_params().items() if name != "combine"}
        if getattr(self, "_loaded", [None])[0] != repr(keywords):  # set_params may have changed them
            self._loaded = repr(keywords), Encoder(unit="sentence", **keywords)
        return self._loaded[1]
