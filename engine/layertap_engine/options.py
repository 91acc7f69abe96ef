"""The choices that decide what a store holds. Imports nothing heavy, because `--help` reads it."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, SupportsIndex, get_args

from layertap_engine.errors import InputError
from layertap_engine.names import find_name
from layertap_engine.taps import Site, Tap, taps_of

DEFAULT_MODEL = "google-bert/bert-base-uncased"

Unit = Literal["word", "token", "sentence", "span"]
Pool = Literal["mean", "first", "last", "max", "cls", "endpoints"]
Special = Literal["drop", "keep", "none"]
WordRule = Literal["punctuation", "whitespace"]
Long = Literal["window", "truncate", "error"]
Precision = Literal["fast", "exact"]
DType = Literal["float16", "float32"]
Format = Literal["arrow", "parquet"]
InputFormat = Literal["auto", "text", "conllu", "conll", "csv", "tsv", "jsonl", "json", "parquet", "arrow"]
Match = Literal["casefold", "exact", "lemma"]
OnError = Literal["stop", "skip"]
Device = str
"""auto, cpu, cuda, or some GPUs, as in cuda:0,1."""
BackendName = Literal["auto", "onnx", "native", "torch", "transformers"]
Transform = str
"""zscore, center, abtt[:K], whiten[:K] or drop-rogue[:K]."""
Combine = Literal["concat", "sum", "mean"]
Kind = Literal["word", "arc", "pair"]
Join = Literal["concat", "difference", "product"]
ProbeName = Literal["linear", "mlp", "structural"]
Export = Literal["arrow", "parquet", "npz", "neurox", "bert-jsonl", "projector"]
Layers = str | int | Iterable[int]
Layer = int | str
"""What a result is about: a number or, for combined layers, a name such as `sum(9-12)`."""


@dataclass(frozen=True)
class Options:
    """How records become rows. Every default has been settled against the model."""

    layers: tuple[int, ...]
    unit: Unit
    pool: Pool
    special: Special
    word_rule: WordRule
    long: Long
    max_length: int
    precision: Precision
    dtype: DType
    no_vectors: bool
    spans: str | None = None
    sites: tuple[Site, ...] = ("layer",)
    ablate: tuple[str, ...] = ()
    seed: int = 0
    """For the ablations that draw lots. Otherwise 0."""

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, Unit)
        check_choice("pool", self.pool, Pool)
        check_choice("special", self.special, Special)
        check_choice("word-rule", self.word_rule, WordRule)
        check_choice("long", self.long, Long)
        check_choice("precision", self.precision, Precision)
        check_choice("dtype", self.dtype, DType)
        if self.unit == "span" and not self.spans:
            raise InputError("--unit span needs to know the spans. Name a column of BIO tags or objects with --spans.")
        if self.spans and self.unit != "span":
            raise InputError("--spans names the spans that get a row each. Add --unit span.")
        if self.pool == "cls" and self.unit != "sentence":
            raise InputError("--pool cls gives one vector for a whole record. Add --unit sentence.")
        if self.pool == "cls" and self.special == "none":
            raise InputError("--pool cls reads a special token, and --special none leaves it out. Drop one of the two.")
        if self.pool == "cls" and "context" in self.ablate:
            raise InputError(
                "--ablate context runs each word alone, so --pool cls would see none. Choose another --pool."
            )
        if not self.taps:
            raise InputError(f"--sites {self.sites[0]} is inside a block, and layer 0 has none. Choose other --layers.")

    @property
    def taps(self) -> tuple[Tap, ...]:
        """One for each vector column, in their order."""
        return taps_of(self.layers, self.sites)


@dataclass(frozen=True)
class Reading:
    """Which of the input's fields, records and words are used."""

    text_column: str | None = None
    pair_column: str | None = None
    on_error: OnError = "stop"
    words: tuple[str, ...] = ()
    match: Match = "casefold"
    max_per_word: int | None = None
    where: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("on-error", self.on_error, OnError)
        check_choice("match", self.match, Match)
        check_positive("max-per-word", self.max_per_word)
        object.__setattr__(self, "seed", operator.index(self.seed))  # NumPy's integers do not go into JSON
        object.__setattr__(self, "max_per_word", self.max_per_word and operator.index(self.max_per_word))
        if self.text_column is not None and self.text_column == self.pair_column:
            raise InputError("--text-column and --pair-column name the same column. Give the pair's second text.")


def split_where(clauses: Iterable[str]) -> dict[str, list[str]]:
    """For each column in `COLUMN` or `COLUMN=VALUE`, the values that it may have. None listed means any."""
    values: dict[str, list[str]] = {}
    for clause in clauses:
        name, equals, value = clause.partition("=")
        values.setdefault(find_name(name, values) or name, []).extend([value] if equals else [])
    return values


def check_choice(flag: str, value: object, choices: object) -> None:
    """Refuse a value that is not in the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise InputError(f"--{flag} cannot be {value!r}. Choose from: {', '.join(get_args(choices))}.")


def check_positive(flag: str, value: object) -> None:
    """Refuse anything but None and whole numbers from 1 up."""
    if value is not None and (not isinstance(value, SupportsIndex) or operator.index(value) < 1):
        raise InputError(f"--{flag} cannot be {value!r}. Give a whole number, 1 or more.")


def check_seed(seed: object) -> int:
    if not isinstance(seed, SupportsIndex) or not 0 <= operator.index(seed) < 2**63:
        raise InputError(f"--seed cannot be {seed!r}. Give a whole number, 0 or more.")
    return operator.index(seed)


def parse_layers(layers: Layers, depth: int) -> tuple[int, ...]:
    """The layers that `all`, `0,6,12`, `9-12`, `-1` or some integers name, in order, for a model of `depth` blocks."""

    def resolve(layer: int) -> int:
        if not -depth - 1 <= layer <= depth:
            raise InputError(
                f"The model has no layer {layer}. Choose --layers from 0 (the embeddings) to {depth}, "
                "or from -1 (the last) backwards."
            )
        return layer % (depth + 1)

    malformed = InputError(f"Cannot read --layers {layers!r}. Write all, a list (0,6,12), a range (9-12) or -1.")
    chosen: set[int] = set()
    if not isinstance(layers, str):
        for layer in layers if isinstance(layers, Iterable) else [layers]:
            if not isinstance(layer, SupportsIndex):
                raise malformed
            chosen.add(resolve(operator.index(layer)))
    elif layers.strip().lower() == "all":
        chosen.update(range(depth + 1))
    else:
        for item in layers.split(","):
            match = re.fullmatch(r"\s*(-?\d{1,9})(?:\s*-\s*(-?\d{1,9}))?\s*", item)
            if not match or (first := resolve(int(match[1]))) > (last := resolve(int(match[2] or match[1]))):
                raise malformed
            chosen.update(range(first, last + 1))
    if not chosen:
        raise malformed
    return tuple(sorted(chosen))


def format_layers(layers: Iterable[int]) -> str:
    """The inverse of `parse_layers`: 0, 9, 10, 11 becomes `0,9-11`."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][-1] == layer - 1:
            runs[-1][1:] = [layer]
        else:
            runs.append([layer])
    return ",".join("-".join(map(str, run)) for run in runs)


def combination_name(combine: Combine, layers: Iterable[int]) -> str:
    """What stands for a layer's number in a result: `sum(9-12)`."""
    return f"{combine}({format_layers(layers)})"


def transform_name(transform: Transform | None) -> str:
    """What to call the vectors."""
    return "z-scored" if transform == "zscore" else transform or "raw"
