"""The train, dev and test splits: open their stores, and refuse those that do not match."""

from collections.abc import Mapping, Sequence

from layertap.features.examples import column_of
from layertap.stores.store import Store, view_of
from layertap.views.compatibility import check_alike
from layertap.views.view import View
from layertap_engine.config.choices import PathLike, Where
from layertap_engine.system.errors import InputError

SPLITS = ("train", "dev", "test")
HELD_OUT = 0.1
MAX_CLASSES = 10_000
_SPLIT_OF = (
    dict.fromkeys(["train", "training", "tr"], "train")
    | dict.fromkeys(["dev", "development", "validation", "valid", "val", "va", "trial"], "dev")
    | dict.fromkeys(["test", "testing", "te"], "test")
)


def open_stores(stores: Sequence[Store | PathLike | None], where: Where) -> dict[str, View]:
    """Those of train, dev and test that are given."""
    views = {name: view_of(store, where) for name, store in zip(SPLITS, stores, strict=True) if store is not None}
    check_alike(list(views.values()))
    return views


def split_by_column(views: Mapping[str, View], column: str) -> dict[str, View]:
    """For a corpus that brings its own splits. Rows that have no value there are left out."""
    if len(views) > 1:
        raise InputError("--split-by divides one store. Leave it out, or --dev and --test.")
    view, values = views["train"], dict[str, list[object]]()
    for value in column_of(view.whole, column, "split-by").take(view.numbers).unique().drop_null().to_pylist():
        if not (split := _SPLIT_OF.get(str(value).strip().lower())):
            raise InputError(
                f"{column} holds {value!r:.40}, and --split-by needs train, dev or test. "
                "Leave those rows out with --where."
            )
        values.setdefault(split, []).append(value)
    if "train" not in values:
        raise InputError(f"No row of {view.name} has the {column} train. Check --split-by and --where.")
    return {split: view.select({column: values[split]}) for split in SPLITS if split in values}
