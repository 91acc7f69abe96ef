"""What a store is planned to hold. It is written once, before any vector, and never changes.

A field that is added here, or to `Options` or `Reading`, needs a default, or stores written earlier stop opening.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from layertap_engine.corpus.corpus import InputFile
from layertap_engine.models.model import ModelCard
from layertap_engine.options import BackendName, Format, Options, Reading, format_layers

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Part:
    records: int
    rows: int
    records_xxh3_128: str


@dataclass(frozen=True)
class Request:
    """Everything that a second run must ask for alike, if it is to finish the first one's store."""

    model: ModelCard
    options: Options
    file_format: Format
    inputs: tuple[InputFile, ...]
    reading: Reading = field(default_factory=Reading)

    @property
    def columns(self) -> dict[str, int]:
        """The width of each vector column."""
        return self.model.widths(self.options)

    def differences(self, asked: "Request") -> list[str]:
        """How this differs from what is asked for now, in the user's terms."""
        found = []
        if self.model.hash != asked.model.hash:
            same_name = self.model.name == asked.model.name
            found.append("other weights, settings or hooks in the model" if same_name else f"--model {self.model.name}")
        else:
            before, now = self._flags(), asked._flags()
            found += [
                f"--{flag} {before[flag]!s:.60} (now {now[flag]!s:.60})" for flag in before if before[flag] != now[flag]
            ]
        if [file.sha256 for file in self.inputs] != [file.sha256 for file in asked.inputs]:
            same_names = [file.path for file in self.inputs] == [file.path for file in asked.inputs]
            names = ", ".join(file.path for file in self.inputs[:3]) + (", ..." if len(self.inputs) > 3 else "")
            found.append(f"other contents in {names}" if same_names else f"the input {names}")
        elif any(
            (a.format, a.encoding) != (b.format, b.encoding) for a, b in zip(self.inputs, asked.inputs, strict=True)
        ):
            found.append("another --input-format or --encoding")
        return found

    def _flags(self) -> dict[str, object]:
        values = (
            asdict(self.options)
            | asdict(self.reading)
            | {
                "words": ",".join(self.reading.words) or None,
                "where": " ".join(self.reading.where) or None,
                "sites": ",".join(self.options.sites),
                "ablate": ",".join(self.options.ablate) or None,
                "layers": format_layers(self.options.layers),
                "no_vectors": "on" if self.options.no_vectors else "off",
                "format": self.file_format,
            }
        )
        return {name.replace("_", "-"): "unset" if value is None else value for name, value in values.items()}


@dataclass(frozen=True)
class Manifest:
    request: Request
    backend: str
    error: tuple[float, ...] | None
    """Each layer's measured error against float32, at its worst site, or None if the back end computes in float32."""
    parts: tuple[Part, ...]
    blank_lines: int
    rows_hash: str
    """Equal for two stores whose rows stand for the same things, in the same order."""
    version: str
    """Of layertap."""
    part_rows: int | None
    skipped: int
    unmatched_words: tuple[str, ...]
    device: str = "cpu"
    """Or cuda. If the plan was made without a GPU, `error` is None, and each part's marker has its own."""

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def differences(self, asked: Request, backend: BackendName, device: str) -> list[str]:
        flags = {"backend": (self.backend, backend), "device": (self.device, device)}
        changed = [f"--{flag} {was} (now {now})" for flag, (was, now) in flags.items() if now not in ("auto", was)]
        return self.request.differences(asked) + changed

    def to_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"format": FORMAT_VERSION, **fields.pop("request"), **fields}, indent=1) + "\n"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        def freeze(values: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

        fields = freeze(fields)
        del fields["format"]
        request = Request(
            ModelCard(**fields.pop("model")),
            Options(**freeze(fields.pop("options"))),
            fields.pop("file_format"),
            tuple(InputFile(**file) for file in fields.pop("inputs")),
            Reading(**freeze(fields.pop("reading"))),
        )
        return cls(request, parts=tuple(Part(**part) for part in fields.pop("parts")), **fields)
