"""Turn records into blocks. A block is a few thousand words' worth of records, as one Arrow record batch.

Its columns are `record`, `text`, `source`, `line`, the input's own columns, and `words`. For each record, `words` is a
list of structs that hold a word's `start`, `end` and labels. Pairs add `text_pair` and each word's `segment`, and a
filter adds whether each word is `kept`. A word that differs from the text at its span, as "de" does from "du", has its
`own_form`. Under `--unit span`, `span_rows` lists each record's spans in the same way. For conversations,
`chat_turns` lists the messages, each with the text that the chat template writes around it.

The functions that take a `column` work on any of these lists.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import lengths_of, offsets_of, owners
from .record import MAX_COLUMNS, Record
from .values import code_point_counts, common_type, convert, fits, integers_of, may_round, narrow_offsets, to_array
from .words import Rule, locate_all_words

BLOCK_CHARACTERS = 1 << 16
"""The size of a block. Records are tokenized a block at a time, which bounds the memory that tokenizing takes."""
RECORD_CHARACTERS = 16
"""What each record adds to a block's size, beside its text."""
CELL_CHARACTERS_PER_CHARACTER = 64
"""A record's other columns are not tokenized, so this many of their characters count as one."""

TURNS = "chat_turns"
TEMPLATE_FIELDS = ("template_before", "template_after")
OWN_COLUMNS = ("record", "text", "source", "line", "words", "span_rows", TURNS)
"""The columns that layertap makes, as opposed to the input's."""
LISTS = ("words", "span_rows", TURNS)
"""The columns that hold a list of structs for each record."""
OWN_FORM = "own_form"
OWN_WORD_FIELDS = ("start", "end", "segment", "kept", OWN_FORM, *TEMPLATE_FIELDS)
_RESERVED = re.compile(
    "(input_)*("
    + "|".join(OWN_COLUMNS + OWN_WORD_FIELDS)
    + r"|text_pair|index|position|n_tokens|token_id|word_index|(layer|attn_out|mlp_out|neurons)_\d+)"
)


def blocks_of(records: Iterable[Record], rule: Rule) -> Iterator[pa.RecordBatch]:
    """Group the records into blocks, and find their words."""
    return (block_of(group, rule) for group in groups_of(records))


def groups_of(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yield the records of each block."""
    group: list[Record] = []
    size = 0
    for record in records:
        group.append(record)
        size += RECORD_CHARACTERS
        for content in (record.content, record.pair or ""):
            size += len(content)  # For given words, this counts a space after each.
            if not isinstance(content, str):
                size += len("".join(content))
        for turn in record.turns:
            size += len(turn.before) + len(turn.after)
        if record.columns:
            cells = sum(len(value) for value in record.columns.values() if isinstance(value, str | bytes | list))
            size += cells // CELL_CHARACTERS_PER_CHARACTER
        if size >= BLOCK_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def joined(blocks: Iterable[pa.RecordBatch], characters: int) -> Iterator[pa.RecordBatch]:
    """Concatenate neighbouring blocks of one schema, for as long as their texts stay within `characters`."""
    run, size = list[pa.RecordBatch](), 0
    for block in blocks:
        length = int(text_lengths(block).sum())
        if run and size + length > characters:
            yield pa.concat_batches(run)
            run, size = [], 0
        run.append(block)
        size += length
    if run:
        yield pa.concat_batches(run)


@functools.lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    """Return the store's name for a column of the input. A name that layertap uses itself gets the prefix `input_`.

    So does such a name that already has the prefix, or the two would collide.
    """
    return f"input_{name}" if _RESERVED.fullmatch(name) else name


def beside_scores(names: Iterable[str], *, lens: bool) -> list[str]:
    """Return the input's column names for a store that has scores. Only there are the scores' names reserved."""
    reserved = r"surprisal|(surprisal|prediction)_\d+" if lens else "surprisal"
    return [f"input_{name}" if re.fullmatch(f"(input_)*({reserved})", name) else name for name in names]


def text_columns(block: pa.RecordBatch) -> list[pa.Array]:
    """Return the block's column of texts, or both columns for pairs."""
    return [block.column("text"), block.column("text_pair")] if is_paired(block) else [block.column("text")]


def is_paired(block: pa.RecordBatch) -> bool:
    """Return whether each record has two texts."""
    return bool(block.schema.get_field_index("text_pair") >= 0)


def has_turns(block: pa.RecordBatch) -> bool:
    """Return whether the records are conversations."""
    return bool(block.schema.get_field_index(TURNS) >= 0)


def mixed_with_conversations(place: str) -> InputError:
    """Return the error for a record that is a conversation among plain texts, or the other way round."""
    return InputError(
        f"{place} and the records before it are not of one kind: a store holds conversations or plain texts. "
        "Extract them separately, or make a store with --chat, in which each plain text is a user's message."
    )


def text_lengths(block: pa.RecordBatch) -> Ints:
    """Return the texts' lengths in code points, shaped (records, 1), or (records, 2) for pairs."""
    return np.array([code_point_counts(column) for column in text_columns(block)]).T


def word_counts(block: pa.RecordBatch, column: str = "words") -> Ints:
    """Return the number of words in each record."""
    return lengths_of(_list_offsets(block.column(column)))


def _flatten(lists: pa.ListArray) -> tuple[pa.StructArray, Ints]:
    """Return all the lists' structs, end to end, and each list's length. Arrow's own functions are slow to call."""
    offsets = _list_offsets(lists)
    return lists.values.slice(offsets[0], offsets[-1] - offsets[0]), lengths_of(offsets)


def _list_offsets(lists: pa.ListArray) -> Ints:
    return np.asarray(lists.offsets.to_numpy() if len(lists) else [0], np.int64)  # an empty array may have no offsets


class Words(NamedTuple):
    """The words of a block, or its spans, end to end. Each array has one entry for each."""

    fields: pa.StructArray
    records: Ints
    """The index in the block of each word's record."""
    starts: Ints
    """Offsets into the word's own text, in code points."""
    ends: Ints
    segments: Ints
    """0, or 1 for a word of a pair's second text."""
    kept: Bools | None
    """Whether the filter keeps each word, or None if words are not being filtered."""

    @classmethod
    def of(cls, block: pa.RecordBatch, column: str = "words") -> "Words":
        fields, counts = _flatten(block.column(column))
        names = fields.type.names
        starts, ends = (fields.field(name).to_numpy().astype(np.int64) for name in ("start", "end"))
        segments = np.asarray(fields.field("segment"), np.int64) if "segment" in names else np.zeros(len(starts), int)
        kept = np.asarray(fields.field("kept")) if "kept" in names else None
        return cls(fields, owners(counts), starts, ends, segments, kept)


def text_bounds(block: pa.RecordBatch) -> Ints:
    """Return where each text starts when all are laid end to end, one character apart.

    With such offsets, one search serves every record of the block.
    """
    return offsets_of(text_lengths(block).ravel() + 1)


def laid_out(block: pa.RecordBatch, column: str, bounds: Ints) -> tuple[Ints, Ints, Ints]:
    """Return every word's start and end when the texts are laid out at `bounds`, and the index of its text."""
    words = Words.of(block, column)
    texts = words.records * len(text_columns(block)) + words.segments
    return words.starts + bounds[texts], words.ends + bounds[texts], texts


def place_of(block: pa.RecordBatch, index: int) -> str:
    """Return where a record came from, for a message."""
    record, source, line = (block[name][index].as_py() for name in ("record", "source", "line"))
    return f"Item {record}" if source is None else f"{source}, line {line}"


class BlockSchema:
    """The columns and types of a corpus. They widen to hold every block that is added."""

    def __init__(self) -> None:
        self._columns: dict[str, pa.DataType] = {}
        self._fields: dict[str, dict[str, pa.DataType]] = {}
        """The types of the structs' fields, for each of the `LISTS`."""
        self._last_added: pa.Schema | None = None
        self._conformed: pa.Schema | None = None
        """The schema that `conform` gives, if it has been called since the last change."""
        self._large_number_types: dict[tuple[str, str], pa.DataType] = {}
        """The types of the columns that hold a number which a float would round.

        A key is the name of the list that the column is in, or "" for a column of the records, and then the column's
        name.
        """

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def add(self, block: pa.RecordBatch) -> None:
        """Widen the schema to hold a block. A column becomes text if a wider type would round its numbers."""
        if self._last_added is None or not block.schema.equals(self._last_added):
            self._last_added = block.schema
            self._conformed = None
            for column in block.schema:
                if column.name in LISTS:
                    _widen(self._columns, column.name, pa.null())  # This only keeps the column's place.
                    for field in column.type.value_type:
                        _widen(self._fields.setdefault(column.name, {}), field.name, field.type)
                else:
                    _widen(self._columns, column.name, column.type)
            from_input = [name for name in self._columns if name not in (*OWN_COLUMNS, "text_pair")]
            from_input += [name for fields in self._fields.values() for name in fields if name not in OWN_WORD_FIELDS]
            if len(from_input) > MAX_COLUMNS:
                raise _too_wide(block)
        for key, array in _wide_numbers(block):
            if key not in self._large_number_types and not fits(array, _as_floats(array.type)):
                self._large_number_types[key] = array.type
        for (list_name, name), kind in self._large_number_types.items():
            types = self._fields[list_name] if list_name else self._columns
            if may_round(kind, types[name]):
                types[name] = pa.string()
                self._conformed = None

    def add_source(self, first: pa.RecordBatch, blocks: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        """Add some `blocks` that all have the types of the `first`. Call this after adding blocks of wider types.

        The blocks are read only if the wider types might round their numbers.
        """
        self.add(first)
        if self._may_round(first):
            for block in blocks():
                self.add(block)

    def _may_round(self, block: pa.RecordBatch) -> bool:
        return any(
            may_round(array.type, (self._fields[list_name] if list_name else self._columns)[name])
            for (list_name, name), array in _wide_numbers(block)
        )

    def conform(self, block: pa.RecordBatch) -> pa.RecordBatch:
        """Return the block in this schema's types, with nulls for the columns and labels that it lacks."""
        if self._conformed is None:
            lists = {name: pa.list_(pa.struct(_without_nulls(types))) for name, types in self._fields.items()}
            self._conformed = pa.schema(_without_nulls(self._columns) | lists)
        if block.schema.equals(self._conformed):
            return block
        given = {name: block[name] for name in block.schema.names if name not in LISTS}
        columns = _with_all_columns(self._columns, given, len(block))
        for name, types in self._fields.items():
            items, counts = _flatten(block[name])
            fields = _with_all_columns(types, dict(zip(items.type.names, items.flatten(), strict=True)), len(items))
            columns[name] = struct_lists(fields, counts)
        return pa.RecordBatch.from_pydict(columns)


def _wide_numbers(block: pa.RecordBatch) -> Iterator[tuple[tuple[str, str], pa.Array]]:
    """Yield the input's columns of 64-bit integers or decimals, each with its list's name and its own."""
    for column in block.schema:
        if column.name in LISTS:
            for field in column.type.value_type:
                if may_round(field.type, pa.float64()):
                    yield (column.name, field.name), block[column.name].flatten().field(field.name)
        elif column.name not in OWN_COLUMNS and may_round(column.type, pa.float64()):
            yield ("", column.name), block[column.name]


def _as_floats(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.float64()) if pa.types.is_nested(kind) else pa.float64()


def _widen(types: dict[str, pa.DataType], name: str, kind: pa.DataType) -> None:
    types[name] = common_type(types[name], kind) if name in types else kind


def _with_all_columns(types: dict[str, pa.DataType], arrays: dict[str, pa.Array], length: int) -> dict[str, pa.Array]:
    """Return an array for each of the `types`, which is all nulls where `arrays` has none."""
    return {
        name: convert(arrays[name], kind) if name in arrays else pa.nulls(length, kind)
        for name, kind in _without_nulls(types).items()
    }


def _without_nulls(types: dict[str, pa.DataType]) -> dict[str, pa.DataType]:
    """Give each column that never had a value the type of strings, which every reader of Arrow accepts."""
    return {name: pa.string() if kind == pa.null() else kind for name, kind in types.items()}


def struct_lists(fields: dict[str, pa.Array], counts: Ints) -> pa.Array:
    """Return an array whose list i holds the next counts[i] structs of the `fields`."""
    struct = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pa.ListArray.from_arrays(integers_of(narrow_offsets(offsets_of(counts)), pa.int32()), struct)


def _too_wide(block: pa.RecordBatch) -> InputError:
    return InputError(
        f"{place_of(block, 0)} and the records around it have over {MAX_COLUMNS:,} different fields. "
        "Keep those that you need, or nest the rest in one."
    )


def block_of(records: list[Record], rule: Rule) -> pa.RecordBatch:
    """Return the block of these records, with their words found by `rule`."""
    paired = records[0].pair is not None
    sides = 2 if paired else 1
    contents = [content for record in records for content in (record.content, record.pair or "")[:sides]]
    texts, lengths, spans = locate_all_words(contents, rule)
    counts = lengths.reshape(len(records), -1).sum(axis=1)
    columns = {
        "record": pa.array([record.number for record in records], pa.int64()),
        "text": pa.array(texts[::sides], pa.string()),
        **({"text_pair": pa.array(texts[1::2], pa.string())} if paired else {}),
        "source": pa.array([record.source for record in records], pa.string()),
        "line": pa.array([record.line for record in records], pa.int64()),
    }
    label_names = dict.fromkeys(chain.from_iterable(record.labels for record in records))
    column_names = dict.fromkeys(chain.from_iterable(record.columns for record in records))
    if len(label_names) + len(column_names) > MAX_COLUMNS:
        raise _too_wide(pa.RecordBatch.from_pydict(columns))

    if odd := next((index for index, one in enumerate(records) if bool(one.turns) != bool(records[0].turns)), None):
        raise mixed_with_conversations(place_of(pa.RecordBatch.from_pydict(columns), odd))

    words = {"start": integers_of(spans[:, 0], pa.int32()), "end": integers_of(spans[:, 1], pa.int32())}
    if paired:
        words["segment"] = pa.array(owners(lengths) % 2, pa.int8())
    if records[0].kept is not None:
        words["kept"] = pa.array(chain.from_iterable(record.kept or () for record in records), pa.bool_())
    words |= {column_name(name): labels for name, labels in _labels(records, label_names, counts).items()}
    columns["words"] = struct_lists(words, counts)
    if records[0].spans is not None:
        columns["span_rows"] = _span_rows(records, columns["words"])
    if records[0].turns:
        columns[TURNS] = _turns(records)
    for name in column_names:
        columns[column_name(name)] = to_array([record.columns.get(name) for record in records])
    return pa.RecordBatch.from_pydict(columns)


def _labels(records: list[Record], names: Iterable[str], counts: Ints) -> dict[str, pa.Array]:
    """Return each label for all the records' words, with nulls for a record that lacks it."""
    sized = list(zip(records, counts.tolist(), strict=True))
    return {
        name: to_array(list(chain.from_iterable(record.labels.get(name) or [None] * count for record, count in sized)))
        for name in names
    }


def _turns(records: list[Record]) -> pa.Array:
    """Return the column `chat_turns`."""
    turns = [turn for record in records for turn in record.turns]
    fields = {
        "start": pa.array([turn.start for turn in turns], pa.int32()),
        "end": pa.array([turn.end for turn in turns], pa.int32()),
        TEMPLATE_FIELDS[0]: pa.array([turn.before for turn in turns], pa.string()),
        TEMPLATE_FIELDS[1]: pa.array([turn.after for turn in turns], pa.string()),
    }
    if any(turn.kept is not None for turn in turns):
        fields["kept"] = pa.array([turn.kept is not False for turn in turns], pa.bool_())
    labels = [turn.labels for turn in turns]
    for name in islice(dict.fromkeys(chain.from_iterable(labels)), MAX_COLUMNS):
        fields[column_name(name)] = to_array([one.get(name) for one in labels])
    return struct_lists(fields, np.array([len(record.turns) for record in records]))


def _span_rows(records: list[Record], words: pa.Array) -> pa.Array:
    """Return the column `span_rows`. Where words are filtered, a span is kept only if it overlaps a kept word."""
    spans = [span for record in records for span in record.spans or ()]
    for record, located in zip(records, words, strict=True):
        if record.kept is not None:
            kept = [word for word in located.as_py() if word["kept"]]
            for span in record.spans or ():
                near = (word for word in kept if word.get("segment", 0) == span.segment)
                span.kept &= any(word["start"] < span.end and span.start < word["end"] for word in near)
    fields = {
        "start": pa.array([span.start for span in spans], pa.int32()),
        "end": pa.array([span.end for span in spans], pa.int32()),
        "segment": pa.array([span.segment for span in spans], pa.int8()),
        "kept": pa.array([span.kept for span in spans], pa.bool_()),
    }
    for name in islice(dict.fromkeys(chain.from_iterable(span.labels for span in spans)), MAX_COLUMNS):
        fields[column_name(name)] = to_array([span.labels.get(name) for span in spans])
    return struct_lists(fields, np.array([len(record.spans or ()) for record in records]))
