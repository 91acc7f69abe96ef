"""`layertap.position`."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from layertap.corpora import CorpusReader
from layertap.extraction import extract
from layertap.ordering.moves import LEAST_SENTENCES, sample_sentences
from layertap.ordering.results import LayerPosition, PositionEmbeddings, PositionProbe, Reordering
from layertap.ordering.tables import compare_tables
from layertap.probing.probe import probe
from layertap.probing.results import Probe
from layertap.saving import Saver
from layertap.selection import Where
from layertap.spaces import raw_spaces
from layertap.store import Store, view_of
from layertap.training import torch_device
from layertap.view import View
from layertap.workers import workers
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
    check_choice,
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
        view = view_of(store, where)
        reading = {
            "layers": layers,
            "sites": sites or "all",
            "combine": combine,
            "transform": transform,
            "fit_on": fit_on,
        }
        return saver.save(_probe_positions(view, reading | shared))
    if reordering is not None:
        _refuse("--reordering", of_stores | of_tables | {"model twice": models[1:]})
        running: dict[str, Any] = {
            "model": (*models, DEFAULT_MODEL)[0],
            "revision": revision,
            "layers": layers,
            "ablate": ablate,
        }
        reader = CorpusReader(text_column, None, input_format, encoding, on_error)
        running |= {"sites": sites or "layer"} | shared
        return saver.save(_detect_moves(reordering, reader, examples or EXAMPLES, epochs or EPOCHS, combine, running))
    if not models:
        raise InputError("Give a STORE to probe, each --model whose position embeddings to compare, or --reordering.")
    _refuse("--model by itself", of_stores | of_moves | {"layers": layers != "all", "sites": sites, "combine": combine})
    return saver.save(compare_tables(models, revision, max_length, top or NEIGHBOURS, seed))


def _refuse(study: str, flags: dict[str, Any]) -> None:
    if unused := [flag for flag, value in flags.items() if value]:
        raise InputError(f"With {study}, position has no use for --{unused[0]}. Leave it out.")


def _probe_positions(view: View, keywords: dict[str, Any]) -> PositionProbe:
    if len(view.table(["position"])["position"].drop_null().unique()) < 2:
        raise InputError(
            f"The rows of {view.name} all have one position, so there is nothing to learn. "
            "Use a store of words or tokens, without --ablate context."
        )
    result = cast(Probe, probe(Store(view), target="position", **keywords))
    return PositionProbe(
        store=view.name,
        model=result.model,
        ablate=view.options.ablate,
        seed=result.seed,
        examples=result.examples,
        positions=result.classes,
        chance=1 / result.classes,
        majority=result.majority,
        layers=tuple(
            LayerPosition(one.layer, one.accuracy, one.accuracy_interval, one.mi, one.site) for one in result.layers
        ),
    )


def _detect_moves(
    corpus: Inputs, reader: CorpusReader, count: int, epochs: int, combine: Combine | None, running: dict[str, Any]
) -> Reordering:
    """`running` holds keywords of `extract`."""
    require("torch", "--reordering trains networks")
    from layertap.ordering.networks import SCRATCH
    from layertap.ordering.reordering import ReorderingTask

    if count < LEAST_SENTENCES:
        raise InputError(f"--examples cannot be {count}. Give {LEAST_SENTENCES} or more.")
    if combine is not None:
        check_choice("combine", combine, Combine)
    with reader.open(corpus) as records:
        sentences = sample_sentences(records(), count, running["seed"])
    task = ReorderingTask(sentences, count, epochs, running["seed"], device := torch_device(running["device"]))
    with tempfile.TemporaryDirectory(prefix="layertap-", ignore_cleanup_errors=True) as folder:
        store = extract(task.records, Path(folder, "moved.store"), **running)
        spaces = raw_spaces(view_of(store), "all", "all", combine)
        heading, total = f"Training {len(spaces) + len(SCRATCH)} pointers ({device})", len(spaces) + len(SCRATCH)
        with workers(heading, total, running["threads"], quiet=running["quiet"], torch=True) as pool:
            return task.run(spaces, pool)
