"""The types of the values that flags take, and the functions that check and parse such values."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex, get_args

from layertap_engine.system.errors import InputError

DEFAULT_MODEL = "google-bert/bert-base-uncased"
TEMPLATE = "template"
"""The value of --start-token that asks for no token beyond those that the tokenizer's template adds."""

PathLike = str | os.PathLike[str]
Inputs = PathLike | Iterable[Any]
"""A file, a folder or a glob, a list of those, a table, or any iterable of texts, word lists or dictionaries."""
Where = str | Iterable[str] | Mapping[str, object]
Unit = Literal["word", "token", "sentence", "span", "turn"]
Pool = Literal["mean", "first", "last", "max", "cls", "endpoints"]
Special = Literal["drop", "keep", "none"]
WordRule = Literal["punctuation", "whitespace"]
Long = Literal["window", "truncate", "error"]
Score = Literal["surprisal", "pll", "pll-l2r"]
Boundary = Literal["none", "corrected"]
ControlTokens = Literal["auto", "text", "feed"]
Spacing = Literal["auto", "written", "spaces"]
RecipeName = Literal["auto", "none", "sentence-transformers"]
Precision = Literal["fast", "exact"]
DType = Literal["float16", "float32"]
Format = Literal["arrow", "parquet"]
InputFormat = Literal[
    "auto",
    "text",
    "conllu",
    "conll",
    "vrt",
    "trees",
    "fasta",
    "tagged",
    "csv",
    "tsv",
    "xlsx",
    "jsonl",
    "json",
    "parquet",
    "arrow",
]
Records = Literal["line", "paragraph", "sentence", "file"]
Names = str | Sequence[str]
"""Names of columns, as a string such as `a,b` or as a list."""
LabelFiles = str | Sequence[str] | Mapping[str, PathLike | Sequence[PathLike]]
"""`NAME=FILE`, a list of such strings, or a mapping from names to files. Each input needs a file of its own."""
Match = Literal["casefold", "exact", "lemma"]
OnError = Literal["stop", "skip"]
Device = str
"""A device is auto, cpu, cuda, or a list of GPUs such as cuda:0,1."""
BackendName = Literal["auto", "onnx", "native", "torch", "transformers"]


def check_choice(flag: str, value: object, choices: object) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise InputError(f"--{flag} cannot be {value!r}. Choose from: {', '.join(get_args(choices))}.")


def check_whole(flag: str, value: object, least: int | None = 1) -> int:
    """Refuse anything but a whole number from `least` up. Return it as an `int`, since JSON cannot hold NumPy's."""
    # A protocol is slow to check, so `int` comes first.
    if not isinstance(value, int | SupportsIndex) or (least is not None and not least <= operator.index(value) < 2**63):
        floor = "" if least is None else f", {least} or more"
        raise InputError(f"--{flag} cannot be {value!r}. Give a whole number{floor}.")
    return operator.index(value)


def as_list(values: object) -> list[Any]:
    """Return the items of a collection, or wrap a single value in a list. A string is a single value."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]


def split_commas(values: object) -> list[str]:
    """Return the items of a string such as `a,b`, or of a list of such strings."""
    return [item for value in as_list(values) for item in str(value).split(",")]


def column_names(names: Names | None) -> tuple[str, ...]:
    """Return the names in a string such as `a,b`, or in a list. A name in a list may contain commas."""
    if names is None:
        return ()
    items = names.split(",") if isinstance(names, str) else as_list(names)
    return tuple(str(name).strip() for name in items)


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """Return the name that equals `wanted`, or else the first that differs only in letter case and outer spaces."""
    names = list(names)
    if wanted in names:
        return wanted
    plain = wanted.strip().casefold()
    return next((name for name in names if name.strip().casefold() == plain), None)


def split_where(clauses: Iterable[str]) -> dict[str, list[str]]:
    """Map each column in the clauses `COLUMN` and `COLUMN=VALUE` to its allowed values. An empty list allows any."""
    values: dict[str, list[str]] = {}
    for clause in clauses:
        name, equals, value = clause.partition("=")
        allowed = values.setdefault(find_name(name, values) or name, [])
        if equals:
            allowed.append(value)
    return values


def label_files(labels: LabelFiles) -> dict[str, list[str]]:
    """Map each column that `--labels` names to its files, in the order in which they were given."""
    if isinstance(labels, Mapping):
        labels = [f"{name}={path}" for name, paths in labels.items() for path in as_list(paths)]
    files: dict[str, list[str]] = {}
    for clause in map(str, as_list(labels)):
        name, _, path = clause.partition("=")
        if not (name.strip() and path) or "://" in name:
            shown = name.partition("://")[0] + "://..." if "://" in name else clause  # it may hold a secret
            raise InputError(f"--labels cannot be {shown!r}. Name the column too, as in --labels tag=FILE.")
        files.setdefault(name.strip(), []).append(path)
    return files
