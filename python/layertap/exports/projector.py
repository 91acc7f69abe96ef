"""Export a folder for TensorBoard's embedding projector."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from layertap.output.files import check_output, names_in, writing
from layertap.views.view import View
from layertap_engine.config.layers import SITES
from layertap_engine.storage.locations import Location
from layertap_engine.storage.storage import storage_at
from layertap_engine.system.errors import InputError, log
from layertap_kernels.decimals import decimal_rows
from .selected import Labels, Selected

MAX_POINTS = 100_000
METADATA, CONFIG = "metadata.tsv", "projector_config.pbtxt"

_EXPORTED_FILE = re.compile(
    rf"vectors(_({'|'.join(SITES)})_(\d+|concat|sum|mean))?\.tsv|metadata\.tsv|projector_config\.pbtxt"
)
_OMITTED_COLUMNS = {"text", "start", "end", "segment", "n_tokens", "source", "line"}
_TABS_AND_BREAKS = re.compile(r"[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


def check_projector(folder: Location, *, overwrite: bool) -> None:
    """Raise an error if the export cannot be written to this `folder`."""
    if isinstance(folder, Path) and folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and --to projector writes a folder. Choose another -o.")
    check_output(folder / METADATA, "-o", overwrite=overwrite)
    if (earlier := _earlier_files(folder)) and not overwrite:
        raise InputError(f"{folder / earlier[0]} exists. Choose another -o, or replace it with --overwrite.")


def points_of(view: View, seed: int) -> View:
    """Return the rows that have tokens, or a sample of them if the projector could not show them all."""
    whole = view.whole
    rows = np.flatnonzero(whole.valid if view.mask is None else whole.valid & view.mask)
    if len(rows) > MAX_POINTS:
        log.warning("The projector shows %d points at most. Sampling them from %d, by --seed.", MAX_POINTS, len(rows))
        rows = np.random.default_rng(seed).choice(rows, MAX_POINTS, replace=False)
    return whole.only(rows)


def write_projector(selected: Selected, folder: Location) -> None:
    """Write the metadata, a file of vectors for each column, and the configuration. They appear when all are done."""
    view = selected.view
    files = {name: "vectors.tsv" if len(selected.columns) == 1 else f"vectors_{name}.tsv" for name in selected.columns}
    labels = Labels(view, (), longest=1024)
    names = ["text", *(name for name in labels.names if name not in _OMITTED_COLUMNS)]
    with ExitStack() as drafts:
        with drafts.enter_context(writing(folder / METADATA)).open("w", encoding="utf-8", newline="\n") as metadata:
            metadata.write(_line(names))
            for batch in labels.scan(names):
                metadata.writelines(_line(row.values()) for row in batch.to_pylist())
        for name, file in files.items():
            with drafts.enter_context(writing(folder / file)).open("wb") as vectors:
                for block in selected.blocks(selected.view.numbers):
                    vectors.writelines(row + b"\n" for row in decimal_rows(selected.read(name, block), b"\t"))
        drafts.enter_context(writing(folder / CONFIG)).write_text(
            "".join(
                f'embeddings {{\n  tensor_name: "{name}"\n  tensor_path: "{file}"\n  metadata_path: "{METADATA}"\n}}\n'
                for name, file in files.items()
            )
        )
        storage_at(folder).delete(_earlier_files(folder))  # so that no old vectors are left beside new labels


def _earlier_files(folder: Location) -> list[str]:
    """Return the names of the files that an earlier export left in the `folder`."""
    return list(filter(_EXPORTED_FILE.fullmatch, names_in(folder)))


def _line(values: Iterable[object]) -> str:
    """Return one line of the metadata. The projector has no quoting, so tabs and line breaks become spaces."""
    return "\t".join("" if value is None else _TABS_AND_BREAKS.sub(" ", str(value)) for value in values) + "\n"
