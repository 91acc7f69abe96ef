"""`layertap.label`."""

from dataclasses import dataclass

from layertap.flags.shared import within_threads
from layertap.flags.tools import LabelFlags
from layertap.output.notebook import Shown
from layertap.views.labelling import TableLabels, read_labels
from layertap_engine.config.declare import takes
from layertap_engine.corpus.readers.source import check_encoding
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.label_files import label_entries, with_stored_labels, without_damaged_labels, write_labels
from layertap_engine.store.labelled import unwrapped
from layertap_engine.system.errors import InputError, log
from .store import view_of


@dataclass(frozen=True)
class Labelled(Shown):
    columns: dict[str, str]
    """The new ones, and their Arrow types."""
    on: tuple[str, ...]
    rows: int
    """How many of the store's found a match."""
    unmatched_rows: int
    """The store's others. They hold null."""
    unmatched_keys: int
    """The table's rows that matched none."""


@takes(LabelFlags)
@within_threads
def label(flags: LabelFlags) -> Labelled:
    """Join a table's other columns to a store's rows, for good. No vector is written again.

    Open the store again to see them. `Store.with_labels` does the same without writing.
    """
    check_encoding(flags.encoding)
    view = view_of(flags.store)
    if not isinstance(folder := unwrapped(view.contents)[0], StoreFolder):
        raise InputError("Labels are written into one store's folder. Label each by itself, or use with_labels.")
    given, seen = read_labels(flags.table, flags.on, flags.encoding, flags.sheet, flags.as_text), label_entries(folder)
    contents = with_stored_labels(folder, seen)  # as it is on disk now
    view = view.over(without_damaged_labels(contents, given.columns.column_names) if flags.overwrite else contents)
    labels = TableLabels(view, given, flags.on, fold=flags.match == "casefold", overwrite=flags.overwrite)
    if names := labels.columns.schema.names:
        write_labels(folder, labels, names, seen, overwrite=flags.overwrite)
    else:
        list(labels)  # it must still agree
        log.warning("%s has no column that %s lacks, so nothing changes.", given.name, view.name)
    columns = {field.name: str(field.type) for field in labels.columns.schema}
    return Labelled(columns, labels.keys, labels.rows, len(view) - labels.rows, labels.unused)
