"""`layertap.position`."""

from collections.abc import Iterable
from typing import Any, cast

from layertap.corpora import CorpusReader
from layertap.ordering.absolute import probe_positions
from layertap.ordering.results import PositionEmbeddings, PositionProbe, Reordering
from layertap.ordering.tables import compare_tables
from layertap.saving import Saver
from layertap.selection import Where
from layertap.store import Store, view_of
from layertap_engine.ablations import Ablate
from layertap_engine.corpus.corpus import Inputs
from layertap_engine.corpus.paths import PathLike
from layertap_engine.errors import InputError
from layertap_engine.extras import require
from layertap_engine.options import (
    DEFAULT_MODEL,
    Combine,
    Device,
    InputFormat,
    Layers,
    OnError,
    Transform,
    check_positive,
    check_seed,
)
from layertap_engine.taps import Sites

EXAMPLES, EPOCHS, NEIGHBOURS = 10_000, 5, 5


def position(
    store: Store | PathLike | None = None,
    *,
    model: PathLike | Iterable[PathLike] = (),
    revision: str | None = None,
    reordering: Inputs | None = None,
    layers: Layers = "all",
    sites: Sites | None = None,
    combine: Combine | None = None,
    where: Where = (),
    transform: Transform | None = None,
    fit_on: Store | PathLike | None = None,
    max_length: int | None = None,
    top: int | None = None,
    ablate: Ablate = (),
    examples: int | None = None,
    epochs: int | None = None,
    text_column: str | None = None,
    input_format: InputFormat = "auto",
    encoding: str | None = None,
    on_error: OnError = "stop",
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> PositionProbe | PositionEmbeddings | Reordering:
    """Where word order is kept. The keywords are the flags of `layertap position`.

    A `store` is probed for absolute position. One `model` or several, by themselves, have their position embeddings
    compared. A `reordering` corpus becomes the task of finding a moved word, from the layers of one `model`.
    """
    for flag, value in {"max-length": max_length, "top": top, "examples": examples, "epochs": epochs}.items():
        check_positive(flag, value)
    several = isinstance(model, Iterable) and not isinstance(model, str) and not hasattr(model, "named_modules")
    models = list(cast(Iterable[PathLike], model)) if several else [cast(PathLike, model)]
    seed, saver = check_seed(seed), Saver(output, plot, overwrite=overwrite)
    of_stores = {"where": where, "transform": transform, "fit-on": fit_on is not None}
    of_tables = {"max-length": max_length, "top": top}
    of_moves = {
        "ablate": ablate,
        "examples": examples,
        "epochs": epochs,
        "text-column": text_column,
        "encoding": encoding,
    }
    of_moves |= {"input-format": input_format != "auto", "on-error": on_error != "stop"}
    shared = {"seed": seed, "device": device, "threads": threads, "quiet": quiet}

    if store is not None:
        _refuse(
            "a STORE",
            of_tables | of_moves | {"model": models, "revision": revision, "reordering": reordering is not None},
        )
        reading = {"layers": layers, "sites": sites or "all", "combine": combine, "transform": transform}
        return saver.save(probe_positions(view_of(store, where), fit_on=fit_on, **reading, **shared))
    if reordering is not None:
        _refuse("--reordering", of_stores | of_tables | {"model twice": models[1:]})
        require("torch", "--reordering trains networks")
        from layertap.ordering.reordering import detect_moves

        running: dict[str, Any] = {
            "model": (*models, DEFAULT_MODEL)[0],
            "revision": revision,
            "layers": layers,
            "ablate": ablate,
        }
        reader = CorpusReader(text_column, None, input_format, encoding, on_error)
        running |= {"sites": sites or "layer"} | shared
        return saver.save(detect_moves(reordering, reader, examples or EXAMPLES, epochs or EPOCHS, combine, running))
    if not models:
        raise InputError("Give a STORE to probe, each --model whose position embeddings to compare, or --reordering.")
    _refuse("--model by itself", of_stores | of_moves | {"layers": layers != "all", "sites": sites, "combine": combine})
    return saver.save(compare_tables(models, revision, max_length, top or NEIGHBOURS, seed))


def _refuse(study: str, flags: dict[str, Any]) -> None:
    if unused := [flag for flag, value in flags.items() if value]:
        raise InputError(f"With {study}, position has no use for --{unused[0]}. Leave it out.")
