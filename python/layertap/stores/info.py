"""`layertap.info`."""

from dataclasses import dataclass, fields

from layertap.flags.shared import within_threads
from layertap.flags.tools import InfoFlags
from layertap.output.notebook import Shown
from layertap_engine.config.declare import takes
from layertap_engine.config.options import Mix
from layertap_engine.pipeline.audit import Audit as Audit, audit_store
from layertap_engine.storage.choose import storage_at
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.joined import Joined
from layertap_engine.store.label_files import LabelFile, with_stored_labels
from layertap_engine.store.labelled import unwrapped
from layertap_engine.store.layout import PART_FOLDERS, part_files, skipped_name
from layertap_engine.system.errors import InputError
from .store import Store, view_of


@dataclass(frozen=True)
class Counts:
    """What the finished parts hold."""

    records: int
    words: int
    tokens: int
    """Special tokens included. A token in two overlapping windows counts once."""
    unknown: int
    """Words with an unknown token."""
    dropped: int
    """Words with no token: the tokenizer dropped them, or truncation cut them off."""
    windowed: int
    """Records that ran in several windows."""
    truncated: int
    """Records that were cut short."""
    blank_lines: int
    """Blank lines and empty rows that were passed over."""
    skipped: int
    """Bad records that were passed over."""
    typed: int = 0
    """Control tokens that were typed in the text, and fed as the real ones."""


@dataclass(frozen=True)
class Info(Shown):
    path: str | None
    complete: bool
    model: str
    revision: str | None
    backend: str
    device: str
    """cpu or cuda."""
    error: tuple[float, ...] | None
    """For each of `layers`, as measured on a sample. None in float32, or if the plan was made without its GPU."""
    inputs: tuple[str, ...]
    rows: int
    """As planned, whether finished or not."""
    layers: tuple[int, ...]
    width: int
    """Of the first of the sites, which `options` lists."""
    columns: tuple[str, ...]
    """Of the rows, apart from the vectors. Empty until the first part is finished."""
    options: dict[str, object]
    """The other keywords of `extract` that decided the contents."""
    counts: Counts
    parts: int
    missing_parts: tuple[int, ...]
    damaged_parts: tuple[int, ...] | None
    """Those whose files no longer match their checksums, or None without `verify`."""
    unmatched_words: tuple[str, ...]
    """Those of `--words` that had no hits."""
    bytes: int
    """On disk."""
    mix: Mix | None = None
    """On the native back end, the products that needed more bits than its fastest form has."""
    audit: Audit | None = None
    damaged_files: tuple[str, ...] = ()
    """With `verify`: those that belong to no part, which are lists of skipped records, and labels."""
    unfinished_append: tuple[str, ...] = ()
    """Its inputs. All else describes the store without it."""
    start_token: str | None = None
    """What a causal model read before each record."""


@takes(InfoFlags)
@within_threads
def info(flags: InfoFlags) -> Info:
    """What a store holds, and how it was made. It need not be finished."""
    if flags.model and not flags.audit:
        raise InputError("--model is for running --audit. Add that, or leave this out.")
    whole = (
        view_of(flags.store).contents
        if isinstance(flags.store, Store | list | tuple)
        else with_stored_labels(StoreFolder.open(storage_at(flags.store)))
    )
    contents, labels = unwrapped(whole)
    if isinstance(contents, Joined):
        raise InputError(f"info describes one store, and {contents.name} are several. Ask for each by itself.")
    manifest = contents.manifest
    missing, damaged, files, size, typical = [], [], [], 0, 0
    appending: tuple[str, ...] = ()
    if isinstance(contents, StoreFolder):
        missing, typical = contents.missing_parts(), contents.widest_part
        if flags.verify:
            damaged = sorted({*contents.damaged_parts(), *contents.damaged_records(missing)})
            files = list(map(skipped_name, contents.damaged_skips()))
            files += [one.name for one in labels if isinstance(one, LabelFile) and not one.is_intact]
        appending = tuple(file.path for file in contents.pending.manifest.inputs) if contents.pending else ()
        size = sum(sum(part_files(contents.storage, folder).values()) for folder in PART_FOLDERS)
    counts, vectors = contents.counts(), manifest.columns
    counts["blank_lines"], counts["skipped"] = manifest.blank_lines, manifest.skipped
    return Info(
        path=None if contents.path is None else str(contents.path),
        complete=not (missing or damaged or files),
        model=manifest.model.name,
        revision=manifest.model.revision,
        backend=manifest.backend,
        device=manifest.device,
        error=manifest.error,
        inputs=tuple(file.path for file in manifest.inputs),
        rows=manifest.rows,
        layers=manifest.options.layers,
        width=next(iter(vectors.values())),
        columns=()
        if typical in missing + damaged
        else tuple(name for name in (contents if files else whole).schema.names if name not in vectors),
        options={name: value for name, value in manifest.flags.items() if name != "layers"},
        counts=Counts(**{field.name: counts[field.name] for field in fields(Counts)}),
        parts=len(manifest.parts),
        missing_parts=tuple(missing),
        damaged_parts=tuple(damaged) if flags.verify else None,
        unmatched_words=manifest.unmatched_words,
        bytes=size,
        mix=manifest.mix,
        audit=audit_store(contents, sorted(set(range(len(manifest.parts))) - set(missing)), flags.model, flags.threads)
        if flags.audit
        else None,
        damaged_files=tuple(files),
        unfinished_append=appending,
        start_token=manifest.start_token,
    )
