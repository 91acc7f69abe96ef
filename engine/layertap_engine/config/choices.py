"""The values that flags take."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex, get_args

from layertap_engine.system.errors import InputError
from .names import find_name

DEFAULT_MODEL = "google-bert/bert-base-uncased"
TEMPLATE = "template"
"""As --start-token, this asks for no token beyond those that the tokenizer's template adds."""

PathLike = str | os.PathLike[str]
Inputs = PathLike | Iterable[Any]
"""A file, a folder or a glob, a list of those, a table, or any iterable of texts, word lists or dictionaries."""
Where = str | Iterable[str] | Mapping[str, object]
Unit = Literal["word", "token", "sentence", "span"]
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
"""`a,b`, or a list."""
LabelFiles = str | Sequence[str] | Mapping[str, PathLike | Sequence[PathLike]]
"""`NAME=FILE`, a list of those, or the file for each name. Several inputs need a file each."""
Match = Literal["casefold", "exact", "lemma"]
OnError = Literal["stop", "skip"]
Device = str
"""auto, cpu, cuda, or some GPUs, as in cuda:0,1."""
BackendName = Literal["auto", "onnx", "native", "torch", "transformers"]


def check_choice(flag: str, value: object, choices: object) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise InputError(f"--{flag} cannot be {value!r}. Choose from: {', '.join(get_args(choices))}.")


def check_whole(flag: str, value: object, least: int | None = 1) -> int:
    """Returns a plain `int`, since NumPy's do not go into JSON."""
    if not isinstance(value, SupportsIndex) or (least is not None and not least <= operator.index(value) < 2**63):
        floor = "" if least is None else f", {least} or more"
        raise InputError(f"--{flag} cannot be {value!r}. Give a whole number{floor}.")
    return operator.index(value)


def split_where(clauses: Iterable[str]) -> dict[str, list[str]]:
    """For each column in `COLUMN` or `COLUMN=VALUE`, the values that it may have. None listed means any."""
    values: dict[str, list[str]] = {}
    for clause in clauses:
        name, equals, value = clause.partition("=")
        values.setdefault(find_name(name, values) or name, []).extend([value] if equals else [])
    return values


def as_list(values: object) -> list[Any]:
    """One value, or several."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]


def listed(values: object) -> list[str]:
    """The items of `a,b`, or of a list of such strings."""
    return [item for value in as_list(values) for item in str(value).split(",")]


def column_names(names: Names | None) -> tuple[str, ...]:
    items = [] if names is None else as_list(names.split(",") if isinstance(names, str) else names)
    return tuple(str(name).strip() for name in items)


def label_files(labels: LabelFiles) -> dict[str, list[str]]:
    """The files for each name, in order."""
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
