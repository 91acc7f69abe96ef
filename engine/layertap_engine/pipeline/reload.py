"""Load the model that made a store."""

from layertap_engine.backends.choose import Placement
from layertap_engine.config.choices import PathLike
from layertap_engine.config.options import Options
from layertap_engine.models.loading.load import load_model
from layertap_engine.models.model import Model
from layertap_engine.store.manifest import Manifest
from layertap_engine.system.errors import InputError
from .extractor import Extractor


def reload_model(manifest: Manifest, folder: PathLike | None, flag: str) -> Model:
    """The model that made a store, from where it was then or from `folder`."""
    card, as_module = manifest.model, manifest.backend == "transformers"
    if card.name.startswith("<"):
        raise InputError(f"{flag} needs the store's model, which was a live module and cannot be loaded again.")
    try:
        model = load_model(folder or card.name, None if folder else card.revision, as_module=as_module)
    except InputError as error:
        raise InputError(
            f"{flag} needs the store's model. If it has moved, give its folder with --model. {error}"
        ) from error
    if not model.card.matches(card):
        raise InputError(f"{model.card.name} is not the model that made the store. Give that one with --model.")
    return model


def reload_extractor(
    manifest: Manifest, options: Options, placement: Placement, folder: PathLike | None, flag: str
) -> Extractor:
    """The store's model, to run with some `options` that were made from the store's own."""
    extractor = Extractor(reload_model(manifest, folder, flag), options, placement)
    if not extractor.card.matches(manifest.model):
        raise InputError(
            f"The recipe of {extractor.card.name} has changed since it made the store. Give the old one with --model."
        )
    return extractor
