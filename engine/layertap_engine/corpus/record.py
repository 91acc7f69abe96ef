"""What every reader yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Record:
    """One input to the model, and where it came from."""

    content: str | Sequence[str]
    """Raw text, or the words that the input gives."""
    source: str | None = None
    line: int | None = None
    columns: Mapping[str, object] = field(default_factory=dict)
    """Values that describe the whole record."""
    labels: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For given words: columns with one value for each word."""
