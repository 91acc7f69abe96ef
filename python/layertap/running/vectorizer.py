"""The class `layertap.Vectorizer`, which offers a model to scikit-learn as a transformer of texts."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin

from layertap.features.gather import Gatherer, recipe_for
from layertap.stores.store import view_of
from layertap.views.choices import Combine
from layertap_engine.config.choices import (
    DEFAULT_MODEL,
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
from layertap_engine.config.declare import with_arguments
from layertap_engine.config.layers import Layers
from layertap_engine.corpus.readers.messages import is_conversation
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Floats
from .encoder import Encoder, EncoderFlags


@dataclass(eq=False, repr=False)
class Vectorizer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that gives one vector for each text or conversation.

    It learns nothing. The model is loaded on first use, and is not pickled.
    """

    # scikit-learn wants the arguments kept unchecked, under their own names. It also passes all of them when it
    # clones an estimator, so only None can say that one was left to the model's recipe.
    model: PathLike = DEFAULT_MODEL
    _: KW_ONLY
    revision: str | None = None
    layers: Layers = -1
    combine: Combine = "concat"
    pool: Pool | None = None
    special: Special | None = None
    start_token: str | None = None
    recipe: RecipeName = "auto"
    prompt: str | None = None
    chat: bool = False
    generation_prompt: bool = False
    control_tokens: ControlTokens = "auto"
    long: Long | None = None
    max_length: int | None = None
    precision: Precision = "fast"
    device: Device = "auto"
    threads: int | None = None

    def fit(self, X: object = None, y: object = None) -> Self:
        """Do nothing, since there is nothing to learn. `X` and `y` are ignored."""
        return self

    def transform(self, X: Iterable[Any]) -> Floats:
        """Return one vector for each string, list of words or list of messages in `X`. An empty one gives zeros."""
        if isinstance(X, str):
            raise InputError("transform() takes many texts, and this is one. Put it in a list.")
        if isinstance(X, np.ndarray) and X.shape[1:] == (1,):  # a column, as a ColumnTransformer hands it over
            # Conversations of one message each have that shape too, and must stay lists.
            X = [[cell] if is_conversation([cell]) else cell for cell in X[:, 0]]
        view = view_of(self._encoder().encode(X))
        layers = view.resolve_in_order(self.layers)
        gather = Gatherer(view, layers, recipe_for(view, layers, {}, self.combine))
        return gather(np.arange(len(view))[:, None])

    def batcher(self, params: object, batch: Iterable[Sequence[str | bytes]]) -> Floats:
        """Return the vectors of a `batch` of word lists, as SentEval's `batcher` must. `params` is ignored."""
        return self.transform([[word.decode() if isinstance(word, bytes) else word for word in one] for one in batch])

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return a name for each dimension of the vectors. `input_features` is ignored."""
        example = [{"role": "user", "content": "a"}] if self.chat or self.generation_prompt else ""
        return np.array([f"vectorizer{dim}" for dim in range(self.transform([example]).shape[1])], object)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keep the old defaults for a pickle from before `start_token`. A classifier may depend on its vectors."""
        if "start_token" not in state:
            state = state | {"start_token": TEMPLATE, "prompt": "", "control_tokens": "text"}
            if state.get("recipe"):  # a recipe then overrode these settings
                state |= {"pool": None, "special": None, "long": None, "control_tokens": "feed"}
            state["recipe"] = state.get("recipe") or "none"
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string, tags.input_tags.two_d_array = False, True, False
        return tags

    def _encoder(self) -> Encoder:
        keywords = {name: value for name, value in self.get_params().items() if name != "combine"}
        loaded_keywords, _ = getattr(self, "_loaded", (None, None))
        if loaded_keywords != repr(keywords):  # set_params may have changed them
            self._loaded = repr(keywords), Encoder(unit="sentence", **keywords)
        return self._loaded[1]


_HELP = {name: declared.flag.help for name, declared in EncoderFlags.declared.items()}
_HELP["combine"] = "How several layers become one vector: concat, sum or mean."
Vectorizer.__init__.__doc__ = with_arguments(
    "The keywords mean what they do for `extract`.", {field.name: _HELP[field.name] for field in fields(Vectorizer)}
)
