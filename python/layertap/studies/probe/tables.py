"""Save the tables of `--predictions` and `--table`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from layertap.analysis.probing.task import ClassificationProbeTask, Labels, ProbeTask
from layertap.analysis.probing.train import Outcome, RidgeOutcome
from layertap.analysis.spaces import Space
from layertap.output.files import writing
from layertap_engine.storage.locations import Location
from layertap_engine.store.tables import write_batches
from layertap_kernels.ragged import owners
from .results import Probe, Regression, tidy_rows

SUFFIXES = (".parquet", ".arrow", ".csv", ".jsonl")


def save_predictions(path: Location, task: ProbeTask, outcomes: Mapping[Space, Outcome]) -> None:
    """Save a row for each layer and test example, with the label and what the layer's probe predicted."""
    _save_table(path, _prediction_batches(task, outcomes))


def save_scores(path: Location, runs: Iterable[Probe | Regression]) -> None:
    """Save a row for each score, with the same columns as `Probes.to_pandas`."""
    rows = [score._asdict() for run in runs for score in tidy_rows(run)]
    if any(isinstance(row["layer"], str) for row in rows):  # a column cannot mix numbers with names like sum(9-12)
        rows = [row | {"layer": str(row["layer"])} for row in rows]
    _save_table(path, [pa.RecordBatch.from_pylist(rows)])


def _prediction_batches(task: ProbeTask, outcomes: Mapping[Space, Outcome]) -> Iterator[pa.RecordBatch]:
    """Yield one batch for each layer."""
    example_columns = _example_columns(task)
    count = len(task.plan.test_indices)
    has_named_layers = any(isinstance(space.layer, str) for space in outcomes)
    has_other_sites = any(space.site != "layer" for space in outcomes)
    for space, outcome in outcomes.items():
        columns = {"layer": pa.repeat(str(space.layer) if has_named_layers else space.layer, count)}
        if has_other_sites:
            columns["site"] = pa.repeat(space.site, count)
        columns |= example_columns
        if isinstance(outcome, RidgeOutcome):
            columns["predicted"] = _label_values(task, cast(Labels, outcome.predicted))
        else:
            columns["predicted"] = _label_values(task, outcome.predictions.predicted)
            columns["bits"] = outcome.predictions.bits
        yield pa.RecordBatch.from_pydict(columns)


def _example_columns(task: ProbeTask) -> dict[str, Any]:
    """Return the columns that say which test example a row is about, and its true label."""
    tests = task.plan.test_splits
    records, indices = tests[0].view.whole.places
    rows = np.concatenate([test.examples.rows for test in tests])
    text_ids = task.text_ids[task.plan.test_indices]
    columns: dict[str, Any] = {}
    for side in range(rows.shape[1]):
        prefix = "second_" if side else ""
        columns[f"{prefix}record"] = records[rows[:, side]]
        columns[f"{prefix}index"] = indices[rows[:, side]]
        columns[f"{prefix}text"] = task.texts.take(text_ids[:, side])
    if len(tests) > 1:
        columns["fold"] = owners(np.array([len(test) for test in tests]))
    columns["label"] = _label_values(task, task.labels[task.plan.test_indices])
    return columns


def _label_values(task: ProbeTask, labels: Labels) -> pa.Array:
    """Turn class ids into the classes' names. Measurements stay as they are."""
    return task.classes.take(labels) if isinstance(task, ClassificationProbeTask) else pa.array(labels)


def _save_table(path: Location, batches: Iterable[pa.RecordBatch]) -> None:
    """Write the batches in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    with writing(path) as draft:
        if suffix in (".parquet", ".arrow"):
            write_batches(draft, "parquet" if suffix == ".parquet" else "arrow", batches)
            return
        with draft.open("wb") as file:
            for number, batch in enumerate(batches):
                if suffix == ".csv":
                    options = pyarrow.csv.WriteOptions(include_header=number == 0)
                    pyarrow.csv.write_csv(_escape_formulas(batch), file, options)
                else:
                    file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in batch.to_pylist())


def _escape_formulas(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    columns = [
        pc.replace_substring_regex(column, r"(?s)^(\s*[=+\-@].)", r"'\1")
        if column.type in (pa.string(), pa.large_string())
        else column
        for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)
