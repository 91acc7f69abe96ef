"""Relate the messages of a block of conversations to its words, so that rows can have a role and a turn."""

import numpy as np
import pyarrow as pa

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import count_up_to
from .block import TURNS, Words, has_turns
from .record import TURN_COLUMNS


def words_with_turns(block: pa.RecordBatch) -> Words:
    """Return the block's words. In conversations, each has its message's role and turn, and is filtered with it."""
    words = Words.of(block)
    if not has_turns(block):
        return words
    turns = Words.of(block, TURNS)
    own_turns = turns_at(turns, words.records, words.starts)
    fields = dict(zip(words.fields.type.names, words.fields.flatten(), strict=True)) | turn_columns(turns, own_turns)
    kept = words.kept  # a filter on words has already left out those of other messages
    if kept is None and turns.kept is not None:
        kept = turns.kept[own_turns]
    return words._replace(fields=pa.StructArray.from_arrays(list(fields.values()), list(fields)), kept=kept)


def turn_rows(block: pa.RecordBatch) -> Words:
    """Return the messages as the rows of `--unit turn`. A filter on words keeps those that hold a kept word."""
    words, turns = Words.of(block), Words.of(block, TURNS)
    if words.kept is None:
        return turns
    with_kept_words = turns_at(turns, words.records, words.starts)[words.kept]
    return turns._replace(kept=np.bincount(with_kept_words, minlength=len(turns.starts)) > 0)


def turns_at(turns: Words, records: Ints, offsets: Ints) -> Ints:
    """Return the index among the block's `turns` of the message that lies at each offset of a record's text."""
    return count_up_to((turns.records << 32) + turns.starts, (records << 32) + offsets) - 1


def turn_columns(turns: Words, chosen: Ints) -> dict[str, pa.Array]:
    """Return the role and the turn of the `chosen` messages. The message -1 gets nulls."""
    indices = pa.array(chosen, mask=chosen < 0)
    return {name: turns.fields.field(name).take(indices) for name in TURN_COLUMNS}
