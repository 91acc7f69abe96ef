"""`layertap.position`."""

from collections.abc import Iterable

from layertap.analysis.saving import Saver
from layertap.stores.store import Store
from layertap.views.choices import Combine, Transform
from layertap_engine.config.ablations import Ablate
from layertap_engine.config.choices import Device, InputFormat, Inputs, Names, OnError, PathLike, Where, as_list
from layertap_engine.config.declare import Flags, takes
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites
from layertap_engine.system.errors import InputError
from layertap_engine.system.extras import require
from .absolute import probe_positions
from .embeddings import compare_tables
from .flags import AbsoluteFlags, EmbeddingFlags, PositionFlags, ReorderingFlags
from .results import PositionEmbeddings, PositionProbe, Reordering
from .sheet import embeddings_sheet, position_sheet, reordering_sheet


@takes(PositionFlags)
def position(
    store: Store | PathLike | None = None,
    *,
    model: PathLike | Iterable[PathLike] = PositionFlags.model,
    revision: str | None = PositionFlags.revision,
    reordering: Inputs | None = PositionFlags.reordering,
    layers: Layers = PositionFlags.layers,
    sites: Sites | None = PositionFlags.sites,
    combine: Combine | None = PositionFlags.combine,
    where: Where = PositionFlags.where,
    transform: Transform | None = PositionFlags.transform,
    fit_on: Store | PathLike | None = PositionFlags.fit_on,
    folds: int | None = PositionFlags.folds,
    max_length: int | None = PositionFlags.max_length,
    top: int | None = PositionFlags.top,
    ablate: Ablate = PositionFlags.ablate,
    examples: int | None = PositionFlags.examples,
    epochs: int | None = PositionFlags.epochs,
    text_column: str | None = PositionFlags.text_column,
    group_by: Names | None = PositionFlags.group_by,
    columns: Names | None = PositionFlags.columns,
    sheet: str | None = PositionFlags.sheet,
    input_format: InputFormat = PositionFlags.input_format,
    encoding: str | None = PositionFlags.encoding,
    on_error: OnError = PositionFlags.on_error,
    seed: int = PositionFlags.seed,
    device: Device = PositionFlags.device,
    threads: int | None = PositionFlags.threads,
    output: PathLike | None = PositionFlags.output,
    plot: PathLike | None = PositionFlags.plot,
    overwrite: bool = PositionFlags.overwrite,
    quiet: bool = PositionFlags.quiet,
) -> PositionProbe | PositionEmbeddings | Reordering:
    """Where word order is kept.

    A `store` is probed for absolute position. One `model` or several, by themselves, have their position embeddings
    compared. A `reordering` corpus becomes the task of finding a moved word, from the layers of one `model`.
    """
    flags = PositionFlags.of(locals())
    flags = flags.but(model=[model] if hasattr(model, "named_modules") else as_list(model))
    saver = Saver(flags)
    if store is not None:
        _refuse_others(flags, AbsoluteFlags, "a STORE")
        return saver.save(probe_positions(flags), position_sheet)
    if reordering is not None:
        _refuse_others(flags, ReorderingFlags, "--reordering")
        require("torch", "--reordering trains networks")
        from .reordering import detect_moves

        return saver.save(detect_moves(flags), reordering_sheet)
    if not flags.model:
        raise InputError("Give a STORE to probe, each --model whose position embeddings to compare, or --reordering.")
    _refuse_others(flags, EmbeddingFlags, "--model by itself")
    return saver.save(compare_tables(flags), embeddings_sheet)


def _refuse_others(flags: PositionFlags, study: type[Flags], chosen_by: str) -> None:
    if unused := flags.changed(name for name in flags.declared if name not in study.declared):
        raise InputError(f"With {chosen_by}, position has no use for --{unused[0]}. Leave it out.")
