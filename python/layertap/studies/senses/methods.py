"""Decide how each layer is clustered, and fetch the substitutes if the store's model has any."""

from collections.abc import Sequence
from dataclasses import replace

from layertap.analysis.spaces import Space
from layertap.flags.studies import SensesFlags
from layertap.views.choices import unless_none
from layertap.views.contexts import contexts_of
from layertap.views.view import View
from layertap_engine.models.model import Model
from layertap_engine.pipeline.reload import reload_model
from layertap_engine.system.errors import InputError, log
from .induction import WordStudy
from .substitutes import Substitutes, has_substitutes

_CLUSTERED, _NAMING = 500, 100
"""How many occurrences are run again, if their substitutes are clustered, or only name the clusters."""


def settle_methods(study: WordStudy, spaces: Sequence[Space], flags: SensesFlags) -> tuple[WordStudy, list[str]]:
    """Substitutes are what the head reads in the last layer, so by default they stand for that layer alone."""
    if flags.method in ("linkage", "kmeans"):
        return study, [flags.method] * len(spaces)
    view = spaces[0].view
    try:
        model = _masked_model(view, flags)
    except InputError as error:
        if flags.method == "substitutes" or flags.model:
            raise
        log.warning("There are no substitutes, so every layer is clustered by linkage. %s", error)
        model = None
    if not (model and model.head):
        if flags.method == "substitutes":
            raise InputError(
                "Substitutes need a masked model with its head, such as BERT, and a store of words, tokens or spans "
                "with no ablation. Choose another --method."
            )
        return study, ["linkage"] * len(spaces)

    def is_last(space: Space) -> bool:
        return space.site == "layer" and view.model.depth in space.layers and not unless_none(flags.transform)

    methods = ["substitutes" if flags.method == "substitutes" or is_last(space) else "linkage" for space in spaces]
    rows = study.rows[study.sample(_CLUSTERED if "substitutes" in methods else _NAMING)]
    log.info("Running the model for substitutes. --method linkage does without.")
    contexts = list(map(contexts_of(view, rows).__getitem__, rows.tolist()))
    return replace(study, substitutes=Substitutes.of(model, model.head, contexts, flags.threads)), methods


def _masked_model(view: View, flags: SensesFlags) -> Model | None:
    manifest = view.contents.manifest
    if view.options.unit == "sentence" or view.options.ablate or manifest.backend == "transformers":
        return None
    return model if has_substitutes(model := reload_model(manifest, flags.model, "Finding them")) else None
