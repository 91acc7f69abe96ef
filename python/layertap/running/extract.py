"""The function `layertap.extract`, which runs a model over a corpus and writes a store."""

from functools import partial
from typing import Any

from layertap.output.progress import extraction_progress
from layertap.stores.store import Store
from layertap.views.selection import where_clauses, words_in_order
from layertap.views.view import View
from layertap_engine.config.choices import column_names, label_files
from layertap_engine.config.declare import takes
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.options import Reading
from layertap_engine.corpus.readers.columns import grouping
from layertap_engine.pipeline.run import run_to_store
from layertap_engine.store.labels import with_stored_labels


@takes(ExtractFlags)
def extract(flags: ExtractFlags) -> Store:
    """Run a model over a corpus, write the store `output`, and open it.

    If `output` already holds a store of the same inputs, model and options, only its missing or damaged parts are
    computed. After `plan` or one `shard`, the store may be unfinished: `info` describes it, but it cannot be read.
    With `append`, any keyword that is left out takes its value from the store.
    """
    folder = run_to_store(flags, _reading(flags), partial(extraction_progress, quiet=flags.quiet))
    return Store(View(with_stored_labels(folder)))


def _reading(flags: ExtractFlags) -> Reading:
    """Bring the flags that say how the input is read into the form in which a store records them."""
    normalised: dict[str, Any] = {
        "words": tuple(sorted(words_in_order(flags.words, flags.word))),
        "where": where_clauses(flags.where),
        "columns": column_names(flags.columns),
        "labels": tuple(label_files(flags.labels)),
        "group_by": grouping(flags.group_by) or column_names(flags.group_by),
    }
    return Reading(**{name: getattr(flags, name) for name in Reading.__struct_fields__} | normalised)
