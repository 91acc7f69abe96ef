"""`layertap.convert`."""

from pathlib import Path

from layertap.features.gather import Gatherer, recipe_for
from layertap.flags.shared import within_threads
from layertap.flags.tools import ConvertFlags
from layertap.output.files import check_output, writing
from layertap.output.progress import progress
from layertap.stores.store import scaling_for, view_of
from layertap.views.choices import unless_none
from layertap_engine.config.declare import takes
from layertap_engine.storage.locations import locate_output
from layertap_engine.system.errors import InputError, log
from .arrays import write_npz, write_table
from .bert_jsonl import layers_for_bert_jsonl, write_bert_jsonl
from .neurox import check_neurox, write_neurox
from .projector import check_folder, points_of, write_projector
from .saelens import CONTEXT_SIZE, check_saelens, whole_sequences, write_saelens
from .selected import Selected


@takes(ConvertFlags)
@within_threads
def convert(flags: ConvertFlags) -> Path | str:
    """Write a store in another tool's format, in bounded memory.

    Returns `output`, which is one file, or for the projector and SAELens a folder. It appears whole, or not at all.
    """
    combine, dtype = flags.combine, flags.dtype
    view, path = view_of(flags.store, flags.where), locate_output(flags.output)
    by_site = {at_site.site: chosen for at_site, chosen in view.by_site(flags.sites, flags.layers)}
    if len(by_site) > 1 and flags.to in ("neurox", "bert-jsonl"):
        raise InputError(f"--to {flags.to} holds one stack of layers. Choose one of --sites {','.join(by_site)}.")
    if flags.sites is None and len(view.options.sites) > 1:
        log.info("Writing only the site %s. The others need --sites.", view.site)
    if dtype and flags.to not in ("arrow", "parquet", "npz", "saelens"):
        raise InputError(f"--to {flags.to} has a number format of its own. Leave out --dtype.")
    if flags.context_size and flags.to != "saelens":
        raise InputError(f"--to {flags.to} has no sequences of one length. Leave out --context-size.")
    if flags.to == "bert-jsonl":
        named = str(flags.layers).strip().lower() != "all"
        by_site = {site: layers_for_bert_jsonl(view, chosen, combine, named=named) for site, chosen in by_site.items()}
    elif flags.to == "neurox":
        check_neurox(view)
    if flags.to == "projector":
        check_folder(path, overwrite=flags.overwrite)
        view = points_of(view, flags.seed % 2**64)
    elif flags.to == "saelens":
        check_saelens(path, overwrite=flags.overwrite)
        view = whole_sequences(view, flags.context_size or CONTEXT_SIZE)
    else:
        check_output(
            path, "-o", [".hdf5"] if flags.to == "neurox" else [], overwrite=flags.overwrite
        )  # NeuroX goes by the name
    if not len(view):
        raise InputError(f"{view.name} has no rows to export. Check --where.")

    columns = {}
    for site, chosen in by_site.items():
        scaling = scaling_for(at_site := view.at(site), chosen, flags.transform, flags.fit_on)
        combined = "vectors" if len(by_site) == 1 else f"{site}_{combine}"
        for name, group in ({combined: chosen} if combine else {at_site.column(one): (one,) for one in chosen}).items():
            columns[name] = Gatherer(at_site, group, recipe_for(at_site, group, scaling, combine or "concat"))
    as_stored = not unless_none(flags.transform) and combine in (None, "concat")
    with progress(f"Writing {len(view):,} rows to {path}", len(view), quiet=flags.quiet) as step:
        dtype = dtype or (view.options.dtype if as_stored else "float32")
        selected = Selected(view, columns, dtype, lambda rows: step(rows, flags.to))
        if flags.to == "projector":
            write_projector(selected, path)
        elif flags.to == "saelens":
            write_saelens(selected, path, flags.context_size or CONTEXT_SIZE)
        else:
            with writing(path) as draft:
                if flags.to == "arrow" or flags.to == "parquet":
                    write_table(selected, draft, flags.to)
                else:
                    {"npz": write_npz, "neurox": write_neurox, "bert-jsonl": write_bert_jsonl}[flags.to](
                        selected, draft
                    )
    return path
