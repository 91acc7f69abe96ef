"""Export the HDF5 file that NeuroX, contextual-repr-analysis and Hewitt's probes (as `ELMo-disk`) read."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from layertap.views.view import View
from layertap_engine.system.errors import InputError, log, require
from layertap_kernels.arrays import Ints
from .selected import Selected


def check_neurox(view: View) -> Any:
    """Check that a view holds words and that h5py is installed, and return the h5py module."""
    if view.options.unit != "word":
        raise InputError(
            f"--to neurox holds words, and {view.name} has a row for each {view.options.unit}. "
            f"Make a store of words with: {view.command(unit='word')}"
        )
    return require("h5py", "--to neurox writes an HDF5 file", "hdf5")


def write_neurox(selected: Selected, path: Path) -> None:
    """Write a dataset of (layers, words, width) for each record, and an index from each sentence to its dataset."""
    h5py = check_neurox(selected.view)
    whole = selected.view.whole
    texts = whole.table(["text"])["text"]
    rows = selected.view.numbers
    rows = rows[~whole.special[rows]]
    # The tools pair the vectors with a text file, by line and by word.
    if not _covers_input(selected.view, rows):
        log.warning("Some of the input is filtered out, skipped or empty. Take the tool's text from sentence_to_index.")
    if empty := np.count_nonzero(~whole.valid[rows]):
        log.warning("%d words have no tokens. They keep their places, with vectors of zeros.", empty)
    if pc.any(pc.match_substring_regex(texts, r"^$|[\s\pZ]")).as_py():
        log.warning("Some words are empty or hold a space. A tool that splits its text at spaces will miscount them.")
    index: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    with h5py.File(path, "w") as file:
        for number, (_, numbers) in enumerate(selected.by_record(rows)):
            dataset = file.create_dataset(
                str(number), (len(selected.columns), len(numbers), max(selected.widths.values())), np.float32
            )
            for start in range(0, len(numbers), selected.block_rows):
                block = numbers[start : start + selected.block_rows]
                dataset[:, start : start + len(block)] = np.stack(
                    [selected.read(name, block) for name in selected.columns]
                )
            words = texts[numbers[0] : numbers[-1] + 1].take(numbers - numbers[0]).to_pylist()
            key = sentence = " ".join(words)
            while key in index:
                repeats[sentence] += 1
                key = f"{sentence} (Occurrence {repeats[sentence] + 1})"
            index[key] = str(number)
        file.create_dataset("sentence_to_index", data=[json.dumps(index)], dtype=h5py.string_dtype())


def _covers_input(view: View, rows: Ints) -> bool:
    """Return whether no word or record of the input was filtered out, skipped or left without `rows`."""
    manifest = view.contents.manifest
    reading, records = manifest.reading, sum(part.records for part in manifest.parts)
    filtered = view.chosen is not None or manifest.skipped or reading.words or reading.where or reading.max_per_word
    return not filtered and len(np.unique(view.whole.places[0][rows])) == records
