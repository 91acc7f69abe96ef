"""`layertap.position`."""

from layertap.analysis.saving import Saver
from layertap.flags.studies import AbsoluteFlags, EmbeddingFlags, PositionFlags, ReorderingFlags
from layertap_engine.config.choices import as_list
from layertap_engine.config.declare import Flags, takes
from layertap_engine.system.errors import InputError
from layertap_engine.system.extras import require
from .absolute import probe_positions
from .embeddings import compare_tables
from .results import PositionEmbeddings, PositionProbe, Reordering
from .sheet import embeddings_sheet, position_sheet, reordering_sheet


@takes(PositionFlags)
def position(flags: PositionFlags) -> PositionProbe | PositionEmbeddings | Reordering:
    """Where word order is kept.

    A `store` is probed for absolute position. One `model` or several, by themselves, have their position embeddings
    compared. A `reordering` corpus becomes the task of finding a moved word, from the layers of one `model`.
    """
    flags = flags.but(model=[flags.model] if hasattr(flags.model, "named_modules") else as_list(flags.model))
    saver = Saver(flags)
    if flags.store is not None:
        _refuse_others(flags, AbsoluteFlags, "a STORE")
        return saver.save(probe_positions(flags.store, flags), position_sheet)
    if flags.reordering is not None:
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
