"""`layertap.Vectorizer`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin

from layertap.features.gather import Gatherer, recipe_for
from layertap.stores.store import view_of
from layertap.views.choices import Combine
from layertap_engine.config.choices import (
    TEMPLATE,
    ControlTokens,
    Device,
    Long,
    PathLike,
    Pool,
    Precision,
    RecipeName,
    Special,
)
from layertap_engine.config.declare import flag, like, takes
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import Layers
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .encoder import Encoder


class VectorizerFlags(ExtractFlags):
    layers: Layers = like(ExtractFlags, default=-1)
    # scikit-learn copies an estimator's arguments, so only None can say that one was left to the recipe.
    special: Special | None = like(ExtractFlags, default=None)  # type: ignore[assignment]
    long: Long | None = like(ExtractFlags, default=None)  # type: ignore[assignment]
    combine: Combine = flag("concat", "How several layers become one vector: concat, sum or mean.")


class Vectorizer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that gives one vector for each text.

    It learns nothing. The model is loaded on first use, and is not pickled.
    """

    @takes(VectorizerFlags)
    def __init__(
        self,
        model: PathLike = VectorizerFlags.model,
        *,
        revision: str | None = VectorizerFlags.revision,
        layers: Layers = VectorizerFlags.layers,
        combine: Combine = VectorizerFlags.combine,
        pool: Pool | None = VectorizerFlags.pool,
        special: Special | None = VectorizerFlags.special,
        start_token: str | None = VectorizerFlags.start_token,
        recipe: RecipeName = VectorizerFlags.recipe,
        prompt: str | None = VectorizerFlags.prompt,
        control_tokens: ControlTokens = VectorizerFlags.control_tokens,
        long: Long | None = VectorizerFlags.long,
        max_length: int | None = VectorizerFlags.max_length,
        precision: Precision = VectorizerFlags.precision,
        device: Device = VectorizerFlags.device,
        threads: int | None = VectorizerFlags.threads,
    ) -> None:
        """The keywords mean what they do for `extract`."""
        self.model, self.revision, self.layers, self.combine = model, revision, layers, combine
        self.pool, self.special, self.long, self.max_length = pool, special, long, max_length
        self.recipe, self.precision, self.device, self.threads = recipe, precision, device, threads
        self.start_token, self.prompt, self.control_tokens = start_token, prompt, control_tokens

    def fit(self, X: object = None, y: object = None) -> Self:
        """Ignores `X` and `y`."""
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
        """The function that SentEval asks for: a `batch` of word lists in, vectors out. It ignores `params`."""
        return self.transform([[word.decode() if isinstance(word, bytes) else word for word in one] for one in batch])

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Ignores `input_features`."""
        return np.array([f"vectorizer{dim}" for dim in range(self.transform([""]).shape[1])], object)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A classifier may have been fitted on a pickle's vectors, so one of conventions 1 keeps what it had."""
        if "start_token" not in state:
            state = state | {"start_token": TEMPLATE, "prompt": "", "control_tokens": "text"}
            if state.get("recipe"):  # it took the place of these
                state |= {"pool": None, "special": None, "long": None, "control_tokens": "feed"}
            state["recipe"] = state.get("recipe") or "none"
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string, tags.input_tags.two_d_array = False, True, False
        return tags

    def _encoder(self) -> Encoder:
        keywords = {name: value for name, value in self.get_params().items() if name != "combine"}
        if getattr(self, "_loaded", [None])[0] != repr(keywords):  # set_params may have changed them
            self._loaded = repr(keywords), Encoder(unit="sentence", **keywords)
        return self._loaded[1]
