"""The types of a store's JSON files: manifests, markers and label entries. Files are validated as they are read."""

import functools
import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from layertap_engine.config.choices import BackendName, Format
from layertap_engine.config.options import NOT_EMPTY, Count, Options, PrecisionMix, Reading, Recorded
from layertap_engine.corpus.inputs import InputFile
from layertap_engine.models.model import ModelCard

FORMAT_VERSION = 2
CHECKSUM_KEY = "xxh3_128"
"""The key under which a manifest holds the checksum of its other fields."""
HASH_SEPARATOR = "+"
"""Joins the `rows_hash` of several plans. Two stores with the same rows may then still have different hashes."""


@functools.cache
def layertap_version() -> str:
    """Return the version that a store records. Looking it up reads the package's metadata from the disk."""
    return version("layertap")


class Request(Recorded, frozen=True, kw_only=True):
    """What a run of `extract` asked for. A later run can finish the store only if it asks for the same."""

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
        """The keywords of `extract` that the request records."""
        return self.options.flags | msgspec.structs.asdict(self.reading) | {"format": self.file_format}


class Part(Recorded, frozen=True):
    """The plan for one part: how many records and rows it has, and the checksum of its file in records/."""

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
    """A hash that is equal for two stores whose rows stand for the same things, in the same order."""
    version: str
    """The version of layertap that made the plan."""
    part_rows: Count | None
    skipped: Count
    unmatched_words: tuple[str, ...]
    device: Literal["cpu", "cuda"] = "cpu"
    """If a plan for GPUs was made on a machine without one, `error` is None, and each part's marker has the error."""
    mix: PrecisionMix | None = None
    """The matrix products for which the native back end does not use its fastest form, or None if there are none."""
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT_VERSION
    """The version of the format of the whole store, including its markers."""
    skipped_xxh3_128: str | None = None
    """The checksum of skipped.jsonl, if there is such a file. Format 1 does not record it."""
    first_record: Count = 0
    next_record: Count | None = None
    """The number after that of the input's last record, whether it was kept or not. Format 1 does not record it."""
    follows: str | None = None
    """For an append, the checksum of the plan before it."""
    start_token: str | None = None
    """The token that a causal model read before each record. Version 1 of the conventions did not record it."""
    recomputed: float | None = None
    """The share of the built-in sample's tokens that were computed again in float32. Markers count the corpus's."""
    chat_template: str | None = None
    """The SHA-256 of the chat template that the records went through, or None if they are not conversations."""

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


def merge_manifests(manifests: Sequence[Manifest]) -> Manifest:
    """Return one manifest that has the parts of all these, in order. Its model and options are those of the first."""
    first, last = manifests[0], manifests[-1]
    if len(manifests) == 1:
        return first
    errors = [one.error for one in manifests if one.error]
    unmatched_in_all = set(first.unmatched_words).intersection(*(one.unmatched_words for one in manifests))
    return msgspec.structs.replace(
        first,
        inputs=tuple(file for one in manifests for file in one.inputs),
        parts=tuple(part for one in manifests for part in one.parts),
        error=tuple(map(max, zip(*errors, strict=True))) or None,
        blank_lines=sum(one.blank_lines for one in manifests),
        skipped=sum(one.skipped for one in manifests),
        rows_hash=HASH_SEPARATOR.join(one.rows_hash for one in manifests),
        unmatched_words=tuple(sorted(unmatched_in_all)),
        next_record=last.next_record,
    )


class FileInfo(Recorded, frozen=True):
    """The size and the checksum of one of a part's files."""

    bytes: Count
    xxh3_128: str


class Marker(Recorded, frozen=True):
    """A part's file in done/. It is written last, and the part exists once it does."""

    counts: dict[str, Count]
    files: Annotated[dict[Literal["rows", "stats", "records", "checks"], FileInfo], msgspec.Meta(min_length=3)]
    hardware: dict[str, Any]


class LabelEntry(Recorded, frozen=True):
    """The JSON file that commits a file of labels. Those have a row for each row that the store had at the time."""

    xxh3_128: str
    """The checksum of the file of labels, which is also its name."""
    columns: tuple[str, ...]
    follows: str
    """The checksum of the store's last plan at the time."""


def to_json(recorded: Recorded) -> str:
    """Return the text of a JSON file. A manifest gets its `format` as the first key, and its checksum as the last."""
    fields = msgspec.to_builtins(recorded, enc_hook=str.__str__)  # the hook converts subclasses, such as NumPy's str
    if isinstance(recorded, Manifest):
        fields = {"format": recorded.format, **fields, CHECKSUM_KEY: checksum_of(fields)}
    return json.dumps(fields, indent=1) + "\n"


def checksum_of(fields: dict[str, Any]) -> str:
    """Return the checksum of a manifest's values. It does not depend on the file's indentation or line endings."""
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def from_json(text: str | bytes) -> Any:
    """Parse a manifest's text into plain values.

    For a name that was not given, the first release recorded any false value that its caller had passed, such as "".
    Those values become None.
    """

    def clear_false_names(fields: dict[str, Any]) -> dict[str, Any]:
        for name in ("spans", "text_column", "pair_column", "encoding"):
            if name in fields and not fields[name]:
                fields[name] = None
        return fields

    return json.loads(text, object_hook=clear_false_names)
