"""Save what each layer's probe said of each test example."""

import json
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from layertap.analysis.probing.classify import Predictions
from layertap.analysis.probing.task import ProbeTask
from layertap.analysis.spaces import Space
from layertap.output.files import writing
from layertap_engine.storage.locations import Location
from layertap_engine.store.tables import write_batches

SUFFIXES = (".parquet", ".arrow", ".csv", ".jsonl")


def save_predictions(path: Location, task: ProbeTask, scores: Mapping[Space, Predictions]) -> None:
    batches, suffix = _batches(task, scores), path.suffix.lower()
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


def _batches(task: ProbeTask, scores: Mapping[Space, Predictions]) -> Iterator[pa.RecordBatch]:
    test, columns = task.splits[2], dict[str, object]()
    records, indices = test.view.whole.places
    for prefix, rows, texts in zip(("", "second_"), test.examples.rows.T, task.text_numbers[2].T, strict=False):
        columns |= {f"{prefix}record": records[rows], f"{prefix}index": indices[rows]}
        columns[f"{prefix}text"] = task.texts.take(texts)
    columns["label"] = task.classes.take(task.labels[2])
    named = any(isinstance(space.layer, str) for space in scores)
    sited = any(space.site != "layer" for space in scores)
    for space, tested in scores.items():
        place = {"layer": str(space.layer) if named else space.layer} | ({"site": space.site} if sited else {})
        predicted = {"predicted": task.classes.take(tested.predicted), "bits": tested.bits}
        yield pa.RecordBatch.from_pydict(
            {name: pa.repeat(one, len(tested.bits)) for name, one in place.items()} | columns | predicted
        )


def _inert(batch: pa.RecordBatch) -> pa.RecordBatch:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""
    columns = [
        pc.replace_substring_regex(column, r"(?s)^(\s*[=+\-@].)", r"'\1")
        if column.type == pa.large_string()
        else column
        for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)
