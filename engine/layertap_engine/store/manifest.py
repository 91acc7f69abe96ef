"""What a store is planned to hold. It is written once, before any vector, and never changes."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from layertap_engine.corpus.files import InputFile
from layertap_engine.models.model import ModelCard
from layertap_engine.options import BackendName, Format, Options, format_layers

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Part:
    records: int
    rows: int


@dataclass(frozen=True)
class Request:
    """Everything that a second run must ask for alike, if it is to finish the first one's store."""

    model: ModelCard
    options: Options
    file_format: Format
    inputs: tuple[InputFile, ...]

    def differences(self, asked: "Request") -> list[str]:
        """How this differs from what is asked for now, in the user's terms."""
        found = []
        if self.model.hash != asked.model.hash:
            same_name = self.model.name == asked.model.name
            found.append("other files for the model" if same_name else f"--model {self.model.name}")
        else:
            before, now = self._flags(), asked._flags()
            found += [f"--{flag} {before[flag]} (now {now[flag]})" for flag in before if before[flag] != now[flag]]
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
        values = asdict(self.options) | {
            "layers": format_layers(self.options.layers),
            "no_vectors": "on" if self.options.no_vectors else "off",
            "format": self.file_format,
        }
        return {name.replace("_", "-"): value for name, value in values.items()}


@dataclass(frozen=True)
class Manifest:
    request: Request
    backend: str
    error: tuple[float, ...] | None
    """Each layer's measured error against float32, or None if the back end computes in float32."""
    parts: tuple[Part, ...]
    blank_lines: int
    rows_hash: str
    """Equal for two stores whose rows stand for the same things, in the same order."""
    version: str
    """Of layertap."""

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def differences(self, asked: Request, backend: BackendName) -> list[str]:
        found = self.request.differences(asked)
        return found if backend in ("auto", self.backend) else [*found, f"--backend {self.backend} (now {backend})"]

    def to_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"format": FORMAT_VERSION, **fields.pop("request"), **fields}, indent=1) + "\n"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        request = Request(
            ModelCard(**fields["model"]),
            Options(**fields["options"] | {"layers": tuple(fields["options"]["layers"])}),
            fields["file_format"],
            tuple(InputFile(**file) for file in fields["inputs"]),
        )
        error = fields["error"] and tuple(fields["error"])
        parts = tuple(Part(**part) for part in fields["parts"])
        return cls(
            request, fields["backend"], error, parts, fields["blank_lines"], fields["rows_hash"], fields["version"]
        )
