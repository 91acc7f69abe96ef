"""Choose the reader for a format, and say which flags apply to it."""

from collections.abc import Iterator, Mapping

from layertap_engine.config.choices import Records
from layertap_engine.corpus.record import Item, Row
from layertap_engine.system.errors import InputError
from .columnar import read_columnar
from .columns import Columns
from .conll import read_conll
from .conllu import read_conllu
from .delimited import read_delimited
from .fasta import read_fasta
from .fields import read_fields
from .jsons import read_json, read_json_lines
from .source import Source
from .text import read_parallel, read_prose, read_tagged
from .trees import read_trees
from .vertical import read_vertical
from .workbook import read_workbook

COUNTED_IN_ROWS = ("parquet", "arrow", "xlsx")
"""The formats whose messages say "row". The others say "line"."""

_TABLES = ("csv", "tsv", "xlsx")
WITH_FIELDS = (*_TABLES, "jsonl", "json", "parquet", "arrow", "python")
"""The formats whose records have named fields."""
_APPLIES_TO = {
    "--pair-column": (WITH_FIELDS, "which has no column names"),
    "--group-by": (WITH_FIELDS, "which has no column names"),
    "--text-column": ((*WITH_FIELDS, "conll", "vrt"), "which has no column names"),
    "--columns": ((*_TABLES, "conll", "conllu", "vrt"), "which has no unnamed columns"),
    "--sheet": (("xlsx",), "which has no sheets"),
    "--records": (("text",), "whose records are set"),
    "--labels": (("text",), "and only plain text takes parallel labels"),
}
"""For each flag, the formats that it applies to, and the reason to give for any other."""


def applies(flag: str, file_format: str) -> bool:
    return file_format in _APPLIES_TO[flag][0]


def check_flags(name: str, file_format: str, given: Mapping[str, object]) -> None:
    """Refuse a flag that would do nothing."""
    for flag, (_, reason) in _APPLIES_TO.items():
        if given.get(flag) and not applies(flag, file_format):
            raise InputError(f"{name} is read as {file_format}, {reason}. Leave out {flag}.")


def read_file(
    source: Source, file_format: str, columns: Columns, records: Records, labels: Mapping[str, Source]
) -> Iterator[Item]:
    """Yield a file's records, faults and blank lines."""
    match file_format:
        case "text":
            return read_parallel(source, labels) if labels else read_prose(source, records)
        case "tagged":
            return read_tagged(source)
        case "vrt":
            return read_vertical(source, columns)
        case "trees":
            return read_trees(source)
        case "fasta":
            return read_fasta(source)
        case "conllu":
            return read_conllu(source, columns)
        case "conll":
            return read_conll(source, columns)
    return read_fields(read_rows(source, file_format, columns), source.name, columns)


def read_rows(source: Source, file_format: str, columns: Columns) -> Iterator[Row]:
    """Yield the rows of a file whose format has named fields."""
    match file_format:
        case "jsonl":
            return read_json_lines(source)
        case "json":
            return read_json(source)
        case "parquet" | "arrow":
            return read_columnar(source, parquet=file_format == "parquet")
        case "xlsx":
            return read_workbook(source, columns)
    return read_delimited(source, "," if file_format == "csv" else "\t", columns)
