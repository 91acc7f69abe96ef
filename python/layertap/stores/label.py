"""`layertap.label`, which adds a table's columns to a store."""

from dataclasses import dataclass

from layertap.flags.shared import within_threads
from layertap.flags.tools import LabelFlags
from layertap.output.results import Result
from layertap.output.sheet import Sheet
from layertap.views.labelling import TableLabels, read_labels
from layertap_engine.config.declare import takes
from layertap_engine.corpus.readers.source import check_encoding
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.labels import (
    label_entries,
    split_labels,
    with_stored_labels,
    without_damaged_labels,
    write_labels,
)
from layertap_engine.system.errors import InputError, log
from .store import view_of

_MOST_LISTED = 20


@dataclass(frozen=True)
class Labelled(Result):
    columns: dict[str, str]
    """The Arrow type of each new column, by name."""
    on: tuple[str, ...]
    rows: int
    """The number of the store's rows that found a match in the table."""
    unmatched_rows: int
    """The number of the store's rows that found none. Their new columns hold null."""
    unmatched_keys: int
    """The number of the table's rows that matched no row of the store."""

    def sheet(self) -> Sheet:
        added = [f"{name} ({kind})" for name, kind in self.columns.items()]
        if len(added) > _MOST_LISTED:
            added[_MOST_LISTED:] = [f"and {len(added) - _MOST_LISTED:,} more"]
        facts = {
            "added": ", ".join(added) or "nothing",
            "on": ", ".join(self.on),
            "rows": f"{self.rows:,} matched, {self.unmatched_rows:,} did not",
            "unused": f"{self.unmatched_keys:,} of the table's rows",
        }
        return Sheet("Labels", facts)


@takes(LabelFlags)
@within_threads
def label(flags: LabelFlags) -> Labelled:
    """Join a table's other columns to a store's rows, and save them in the store. No vector is written again.

    Open the store again to see the new columns. `Store.with_labels` does the same without writing.
    """
    check_encoding(flags.encoding)
    view = view_of(flags.store)
    folder = split_labels(view.contents)[0]
    if not isinstance(folder, StoreFolder):
        raise InputError("Labels are written into one store's folder. Label each by itself, or use with_labels.")
    given = read_labels(flags.table, flags.on, flags.encoding, flags.sheet, flags.as_text)
    seen = label_entries(folder)
    contents = with_stored_labels(folder, seen)  # Labels may have been added since the store was opened.
    if flags.overwrite:
        contents = without_damaged_labels(contents, given.columns.column_names)
    view = view.over(contents)
    labels = TableLabels(view, given, flags.on, fold=flags.match == "casefold", overwrite=flags.overwrite)
    if names := labels.columns.schema.names:
        write_labels(folder, labels, names, seen, overwrite=flags.overwrite)
    else:
        list(labels)  # Reading the labels checks that the columns which the store has too agree with it.
        log.warning("%s has no column that %s lacks, so nothing changes.", given.name, view.name)
    columns = {field.name: str(field.type) for field in labels.columns.schema}
    return Labelled(columns, labels.keys, labels.rows, len(view) - labels.rows, labels.unused)
