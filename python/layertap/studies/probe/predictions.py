"""Save tables: what each layer's probe said of each test example, and every figure of a run."""

import json
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from layertap.analysis.probing.fits import Outcome
from layertap.analysis.probing.ridge import Regressed
from layertap.analysis.probing.task import ProbeTask, Task
from layertap.analysis.spaces import Space
from layertap.output.files import writing
from layertap_engine.storage.locations import Location
from layertap_engine.store.tables import write_batches
from layertap_kernels.ragged import owners
from .results import Probe, Regression, figures_of

SUFFIXES = (".parquet", ".arrow", ".csv", ".jsonl")


def save_predictions(path: Location, task: Task, outcomes: Mapping[Space, Outcome | Regressed]) -> None:
    save_table(path, _batches(task, outcomes))


def save_table(path: Location, batches: Iterable[pa.RecordBatch]) -> None:
    """In the format that its name ends with."""
    suffix = path.suffix.lower()
    with writing(path) as draft:
        if suffix in (".parquet", ".arrow"):
            write_batches(draft, "parquet" if suffix == ".parquet" else "arrow", batches)
            return
        with draft.open("wb") as file:
            for number, batch in enumerate(batches):
                if suffix == ".csv":
                    pyarrow.csv.write_csv(_inert(batch), file, pyarrow.csv.WriteOptions(include_header=not number))
                else:
                    file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in batch.to_pylist())


def save_figures(path: Location, runs: Iterable[Probe | Regression]) -> None:
    """A row for each figure, as `Probes.to_pandas` has them."""
    rows = [one._asdict() for run in runs for one in figures_of(run)]
    if any(isinstance(row["layer"], str) for row in rows):
        rows = [row | {"layer": str(row["layer"])} for row in rows]
    save_table(path, [pa.RecordBatch.from_pylist(rows)])


def _batches(task: Task, scores: Mapping[Space, Outcome | Regressed]) -> Iterator[pa.RecordBatch]:
    tests, tested_places, columns = task.design.tests, task.design.tested, dict[str, object]()
    (records, indices), sides = tests[0].view.whole.places, np.concatenate([test.examples.rows for test in tests]).T
    for prefix, rows, texts in zip(("", "second_"), sides, task.text_numbers[tested_places].T, strict=False):
        columns |= {f"{prefix}record": records[rows], f"{prefix}index": indices[rows]}
        columns[f"{prefix}text"] = task.texts.take(texts)
    if tests[1:]:
        columns["fold"] = owners(np.array([len(test.places) for test in tests]))
    name_of = task.classes.take if isinstance(task, ProbeTask) else pa.array
    columns["label"] = name_of(task.labels[tested_places])
    named = any(isinstance(space.layer, str) for space in scores)
    sited = any(space.site != "layer" for space in scores)
    for space, tested in scores.items():
        place = {"layer": str(space.layer) if named else space.layer} | ({"site": space.site} if sited else {})
        predicted = {"predicted": name_of((tested if isinstance(tested, Regressed) else tested.scores).predicted)}
        predicted |= {"bits": tested.scores.bits} if isinstance(tested, Outcome) else {}
        yield pa.RecordBatch.from_pydict(
            {name: pa.repeat(one, len(tested_places)) for name, one in place.items()} | columns | predicted
        )


def _inert(batch: pa.RecordBatch) -> pa.RecordBatch:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""
    columns = [
        pc.replace_substring_regex(column, r"(?s)^(\s*[=+\-@].)", r"'\1")
        if column.type in (pa.string(), pa.large_string())
        else column
        for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)
