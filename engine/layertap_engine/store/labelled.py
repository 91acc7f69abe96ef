"""A store's contents with more columns, which lie apart from its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from .contents import Contents, Parts
from .tables import Rows, conformed, widened


class LabelSource(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def parts(self) -> int:
        """How many it covers, from the first."""

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]: ...

    def require_intact(self) -> None: ...


@dataclass(frozen=True)
class LabelsInMemory:
    batches: list[pa.RecordBatch]
    """One for each part."""

    @property
    def columns(self) -> Sequence[str]:
        return list(self.schema.names)

    @property
    def schema(self) -> pa.Schema:
        return self.batches[0].schema

    @property
    def parts(self) -> int:
        return len(self.batches)

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        return (self.batches[part].select(columns) for part in parts)

    def require_intact(self) -> None:
        """It has no files."""


class WithLabels:
    """Parts that were appended later have nulls there, unless their input brought a column of that name."""

    def __init__(self, inner: Contents, labels: LabelSource) -> None:
        self.inner, self.labels = inner, labels

    def __getattr__(self, name: str) -> Any:
        """All else is as in the store."""
        if name == "inner":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.inner, name)

    @cached_property
    def schema(self) -> pa.Schema:
        own, others = self.labels.schema, self.inner.schema
        if self.labels.parts == len(self.inner.manifest.parts):
            others = pa.schema(field for field in others if field.name not in own.names)
        return widened([others, own])

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        if not (own := [name for name in columns if name in self.labels.columns]):
            yield from self.inner.rows(columns, mapped=mapped, parts=parts)
            return
        schema, parts = pa.schema(map(self.schema.field, columns)), parts or range(len(self.inner.manifest.parts))
        if covered := [part for part in parts if part < self.labels.parts]:
            labels = Rows(self.labels.rows(own, covered))
            others = [name for name in columns if name not in own] or ["segment"]
            for batch in self.inner.rows(others, mapped=mapped, parts=covered):
                arrays = [*batch.columns, *labels.take(len(batch)).columns]
                yield conformed(pa.RecordBatch.from_arrays(arrays, [*others, *own]), schema)
        if later := parts[len(covered) :]:
            others = [name for name in columns if name in self.inner.schema.names] or ["segment"]
            yield from (conformed(batch, schema) for batch in self.inner.rows(others, mapped=mapped, parts=later))

    def require_intact(self) -> None:
        self.inner.require_intact()
        self.labels.require_intact()


def unwrapped(contents: Contents) -> tuple[Contents, list[LabelSource]]:
    """The contents without any labels, and those, the oldest first."""
    if not isinstance(contents, WithLabels):
        return contents, []
    inner, sources = unwrapped(contents.inner)
    return inner, [*sources, contents.labels]


def label_columns(contents: Contents) -> list[str]:
    """Those that were added after extraction, and so may be replaced."""
    return [name for source in unwrapped(contents)[1] for name in source.columns]
