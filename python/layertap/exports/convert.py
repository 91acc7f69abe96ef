"""`layertap.convert`: choose the layers and rows to export, and hand them to the writer of a format."""

from pathlib import Path

from layertap.features.gather import Gatherer, recipe_for
from layertap.flags.shared import within_threads
from layertap.flags.tools import ConvertFlags
from layertap.output.files import check_output, writing
from layertap.output.progress import progress
from layertap.stores.store import scaling_for, view_of
from layertap.views.choices import transform_or_none
from layertap.views.view import View, means_all
from layertap_engine.config.declare import takes
from layertap_engine.config.layers import Site
from layertap_engine.storage.locations import Location, locate_output
from layertap_engine.system.errors import InputError, log
from .arrays import write_npz, write_table
from .bert_jsonl import layers_for_bert_jsonl, write_bert_jsonl
from .neurox import check_neurox, write_neurox
from .projector import check_projector, points_of, write_projector
from .saelens import CONTEXT_SIZE, check_saelens, whole_sequences, write_saelens
from .selected import Selected


@takes(ConvertFlags)
@within_threads
def convert(flags: ConvertFlags) -> Path | str:
    """Write a store in another tool's format, in bounded memory.

    Returns `output`, which is one file, or for the projector and SAELens a folder. It appears whole, or not at all.
    """
    view = view_of(flags.store, flags.where)
    path = locate_output(flags.output)
    layers_by_site = _choose_layers(view, flags)
    view = _choose_rows(view, path, flags)
    columns = _vector_columns(view, layers_by_site, flags)
    is_as_stored = not transform_or_none(flags.transform) and flags.combine in (None, "concat")
    dtype = flags.dtype or (view.options.dtype if is_as_stored else "float32")
    with progress(f"Writing {len(view):,} rows to {path}", len(view), quiet=flags.quiet) as step:
        _write(Selected(view, columns, dtype, lambda rows: step(rows, flags.to)), path, flags)
    return path


def _choose_layers(view: View, flags: ConvertFlags) -> dict[Site, tuple[int, ...]]:
    """Check that the flags suit the format, and return the layers to export at each site."""
    by_site = {at_site.site: layers for at_site, layers in view.by_site(flags.sites, flags.layers)}
    if len(by_site) > 1 and flags.to in ("neurox", "bert-jsonl"):
        raise InputError(f"--to {flags.to} holds one stack of layers. Choose one of --sites {','.join(by_site)}.")
    if flags.sites is None and len(view.options.sites) > 1:
        log.info("Writing only the site %s. The others need --sites.", view.site)
    if flags.dtype and flags.to not in ("arrow", "parquet", "npz", "saelens"):
        raise InputError(f"--to {flags.to} has a number format of its own. Leave out --dtype.")
    if flags.context_size and flags.to != "saelens":
        raise InputError(f"--to {flags.to} has no sequences of one length. Leave out --context-size.")
    if flags.to == "bert-jsonl":
        for site, layers in by_site.items():
            by_site[site] = layers_for_bert_jsonl(view, layers, flags.combine, named=not means_all(flags.layers))
    return by_site


def _choose_rows(view: View, path: Location, flags: ConvertFlags) -> View:
    """Check that the export may be written to `path`, and return the rows that the format can hold."""
    if flags.to == "projector":
        check_projector(path, overwrite=flags.overwrite)
        view = points_of(view, flags.seed)
    elif flags.to == "saelens":
        check_saelens(path, overwrite=flags.overwrite)
        view = whole_sequences(view, flags.context_size or CONTEXT_SIZE)
    elif flags.to == "neurox":
        check_neurox(view)
        check_output(path, "-o", [".hdf5"], overwrite=flags.overwrite)  # NeuroX tells the format by the suffix
    else:
        check_output(path, "-o", overwrite=flags.overwrite)
    if not len(view):
        raise InputError(f"{view.name} has no rows to export. Check --where.")
    return view


def _vector_columns(view: View, by_site: dict[Site, tuple[int, ...]], flags: ConvertFlags) -> dict[str, Gatherer]:
    """Fit the transform, and return the source of each vector column by its name in the export."""
    columns = {}
    for site, layers in by_site.items():
        at_site = view.at(site)
        scaling = scaling_for(at_site, layers, flags.transform, flags.fit_on)
        if flags.combine:
            name = "vectors" if len(by_site) == 1 else f"{site}_{flags.combine}"
            columns[name] = Gatherer(at_site, layers, recipe_for(at_site, layers, scaling, flags.combine))
        else:
            for layer in layers:
                columns[at_site.column(layer)] = Gatherer(at_site, [layer], recipe_for(at_site, [layer], scaling))
    return columns


def _write(selected: Selected, path: Location, flags: ConvertFlags) -> None:
    if flags.to == "projector":
        write_projector(selected, path)
    elif flags.to == "saelens":
        write_saelens(selected, path, flags.context_size or CONTEXT_SIZE)
    else:
        with writing(path) as draft:
            if flags.to == "npz":
                write_npz(selected, draft)
            elif flags.to == "neurox":
                write_neurox(selected, draft)
            elif flags.to == "bert-jsonl":
                write_bert_jsonl(selected, draft)
            else:
                write_table(selected, draft, flags.to)
