"""A store's contents with more columns, which lie apart from its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol

import pyarrow as pa

from .contents import Contents, Parts
from .tables import Rows, conformed, holding, widened


class LabelSource(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def parts(self) -> int:
        """How many it covers, from the first."""

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]: ...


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


class WithLabels:
    """Parts that were appended later have nulls there, unless their input brought a column of that name."""

    def __init__(self, contents: Contents, *sources: LabelSource) -> None:
        """Of two columns of one name, the later counts. The `contents` may have labels already."""
        self.inner, earlier = unwrapped(contents)
        self._owners: dict[str, LabelSource] = {}
        for source in (*earlier, *sources):
            for name in source.columns:
                self._owners.pop(name, None)
                self._owners[name] = source
        self.sources = list({id(source): source for source in self._owners.values()}.values())

    def __getattr__(self, name: str) -> Any:
        """All else is as in the store."""
        if name == "inner":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.inner, name)

    @cached_property
    def schema(self) -> pa.Schema:
        count, inner = len(self.inner.manifest.parts), self.inner.schema
        partial_names = [name for name, source in self._owners.items() if source.parts < count and name in inner.names]
        others = pa.schema(field for field in inner if field.name in partial_names or field.name not in self._owners)
        own = pa.schema(source.schema.field(name) for name, source in self._owners.items())
        schema = widened([others, own])
        for name in partial_names:
            source = self._owners[name]
            labelled, later = partial(source.rows, parts=range(source.parts)), range(source.parts, count)
            sources = [(own, labelled), (inner, partial(self.inner.rows, parts=later))]
            schema = holding(schema, [(pa.schema([whole.field(name)]), read) for whole, read in sources])
        return schema

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        if not (owners := {name: self._owners[name] for name in columns if name in self._owners}):
            yield from self.inner.rows(columns, mapped=mapped, parts=parts)
            return
        schema, parts = pa.schema(map(self.schema.field, columns)), parts or range(len(self.inner.manifest.parts))
        for covered, run in groupby(parts, lambda part: [name for name in owners if part < owners[name].parts]):
            own, by_source = list(run), dict[int, list[str]]()
            for name in covered:
                by_source.setdefault(id(owners[name]), []).append(name)
            labels = [Rows(owners[names[0]].rows(names, own)) for names in by_source.values()]
            others = [name for name in columns if name not in covered and name in self.inner.schema.names]
            for batch in self.inner.rows(others or ["segment"], mapped=mapped, parts=own):
                taken = [batch, *(rows.take(len(batch)) for rows in labels)]
                arrays = {name: one[name] for one in taken for name in one.schema.names}
                yield conformed(pa.RecordBatch.from_pydict(arrays), schema)


def unwrapped(contents: Contents) -> tuple[Contents, list[LabelSource]]:
    """The contents without any labels, and those that are in use, the oldest first."""
    return (contents.inner, contents.sources) if isinstance(contents, WithLabels) else (contents, [])


def label_columns(contents: Contents) -> list[str]:
    """Those that were added after extraction, and so may be replaced."""
    return list(dict.fromkeys(name for source in unwrapped(contents)[1] for name in source.columns))
