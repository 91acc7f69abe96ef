"""The store's JSON files, as types. Reading one checks it against them."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from layertap_engine.config.choices import BackendName, Format
from layertap_engine.config.options import NOT_EMPTY, Count, Mix, Options, Reading, Recorded
from layertap_engine.corpus.inputs import InputFile
from layertap_engine.models.model import ModelCard

FORMAT_VERSION = 2
CHECKSUM = "xxh3_128"
"""The key under which a manifest holds the checksum of its other fields."""
JOINER = "+"
"""In a `rows_hash` of several. Such a one may differ from another's, though the rows are the same."""


class Request(Recorded, frozen=True, kw_only=True):
    """Everything that a second run must ask for alike, if it is to finish the first one's store."""

    model: ModelCard
    options: Options
    file_format: Format
    inputs: tuple[InputFile, ...]
    reading: Reading = Reading()

    def __post_init__(self) -> None:
        if max(self.options.layers) > self.model.depth:
            raise ValueError(f"options.layers goes past the model's depth, {self.model.depth}")

    @property
    def columns(self) -> dict[str, int]:
        """The width of each vector column."""
        return self.model.widths(self.options)

    @property
    def flags(self) -> dict[str, Any]:
        """The keywords of `extract` that it records."""
        return self.options.flags | msgspec.structs.asdict(self.reading) | {"format": self.file_format}


class Part(Recorded, frozen=True):
    records: Count
    rows: Count
    records_xxh3_128: str


class Manifest(Request, frozen=True, kw_only=True):
    """What a store, or an append to it, is planned to hold. It is written before any vector, and never changes."""

    backend: BackendName
    error: tuple[float, ...] | None
    """Each layer's measured error against float32, at its worst site, or None if the back end computes in float32."""
    parts: Annotated[tuple[Part, ...], NOT_EMPTY]
    blank_lines: Count
    rows_hash: str
    """Equal for two stores whose rows stand for the same things, in the same order."""
    version: str
    """Of layertap."""
    part_rows: Count | None
    skipped: Count
    unmatched_words: tuple[str, ...]
    device: Literal["cpu", "cuda"] = "cpu"
    """If a plan for GPUs was made without one, `error` is None, and each part's marker has its own."""
    mix: Mix | None = None
    """On the native back end, if any product left the fastest rung."""
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT_VERSION
    """Of the whole store, markers too."""
    skipped_xxh3_128: str | None = None
    """Of skipped.jsonl, if there is one. Format 1 has none."""
    first_record: Count = 0
    next_record: Count | None = None
    """The number after its input's last record, whether that was kept or not. Format 1 has none."""
    follows: str | None = None
    """For an append, the checksum of the plan before it."""
    start_token: str | None = None
    """What a causal model read before each record. Conventions 1 did not record it."""

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


def merged(manifests: Sequence[Manifest]) -> Manifest:
    """One that stands for several, whose parts follow each other. How it was asked for is as in the first."""
    first, last = manifests[0], manifests[-1]
    if len(manifests) == 1:
        return first
    errors = [one.error for one in manifests if one.error]
    return msgspec.structs.replace(
        first,
        inputs=tuple(file for one in manifests for file in one.inputs),
        parts=tuple(part for one in manifests for part in one.parts),
        error=tuple(map(max, zip(*errors, strict=True))) or None,
        blank_lines=sum(one.blank_lines for one in manifests),
        skipped=sum(one.skipped for one in manifests),
        rows_hash=JOINER.join(one.rows_hash for one in manifests),
        unmatched_words=tuple(
            sorted(set(first.unmatched_words).intersection(*(one.unmatched_words for one in manifests)))
        ),
        next_record=last.next_record,
    )


class Written(Recorded, frozen=True):
    bytes: Count
    xxh3_128: str


class Marker(Recorded, frozen=True):
    """Commits a part."""

    counts: dict[str, Count]
    files: Annotated[dict[Literal["rows", "stats", "records", "checks"], Written], msgspec.Meta(min_length=3)]
    hardware: dict[str, Any]


class LabelEntry(Recorded, frozen=True):
    """Commits a file of labels, which has a row for each row of the store as it was then."""

    xxh3_128: str
    """Of the file, which is named after it."""
    columns: tuple[str, ...]
    follows: str
    """The checksum of the store's last plan at the time."""


def to_text(recorded: Recorded) -> str:
    fields = msgspec.to_builtins(recorded, enc_hook=str.__str__)  # NumPy's strings, for example
    if isinstance(recorded, Manifest):
        fields[CHECKSUM] = checksum_of(fields)
    return json.dumps(dict(sorted(fields.items(), key=lambda field: field[0] != "format")), indent=1) + "\n"


def checksum_of(fields: dict[str, Any]) -> str:
    """Of the values, so it survives other indents and line endings."""
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def from_text(text: str | bytes) -> Any:
    """Where a name was left out, the first release recorded whatever false value its caller had given."""
    names = ("spans", "text_column", "pair_column", "encoding")
    return json.loads(text, object_hook=lambda part: part | {name: None for name in names if not part.get(name, 1)})
