"""Join a treebank's words as they were written: with no space where it says SpaceAfter=No, and "du" for "de le"."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import find_name
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of
from .block import LISTS, OWN_FORM, laid_out, struct_lists, text_bounds, text_columns, word_counts
from .record import Multiword, Record

MISC = "misc"
_NO_SPACE = r"(?i)\bSpaceAfter\W+No\b"
"""Matches SpaceAfter=No, and also the form that `datasets` writes: {'SpaceAfter': 'No'}."""


def multiwords_of(records: Sequence[Record], block: pa.RecordBatch) -> Iterator[Multiword]:
    """Yield the multiword tokens of a block's records, with their words numbered through the block."""
    for record, first in zip(records, offsets_of(word_counts(block)).tolist(), strict=False):
        yield from (one._replace(first=first + one.first) for one in record.multiwords)


class _Edit(NamedTuple):
    """A replacement in a block's texts, which are laid end to end so that one list of edits serves them all."""

    start: int
    end: int
    new: str


def as_written(block: pa.RecordBatch, multiwords: Iterable[Multiword]) -> pa.RecordBatch:
    """Return the block with its texts as they were written, and its offsets moved to match.

    In the given block, words are joined by spaces. A multiword token that its words do not spell takes their place.
    They all get its span, and keep their own forms.
    """
    words = block["words"].flatten()
    multiwords = list(multiwords)
    misc = find_name(MISC, words.type.names)
    no_space = _has_no_space_after(words.field(misc)) if misc else np.zeros(len(words), bool)
    if not (multiwords or no_space.any()):
        return block

    by_record = zip(*(column.to_pylist() for column in text_columns(block)), strict=True)
    whole = "".join(f"{text}\n" for texts in by_record for text in texts)
    bounds = text_bounds(block)
    spans = {name: laid_out(block, name, bounds) for name in LISTS if name in block.schema.names}
    edits, own_forms = _find_edits(whole, spans["words"], no_space, multiwords)
    whole = _apply_edits(whole, edits)
    offsets = _MovedOffsets(edits, bounds[-1])
    new_bounds = offsets.of_starts(bounds)

    columns = {name: block[name] for name in block.schema.names}
    written = [whole[start : stop - 1] for start, stop in pairwise(new_bounds.tolist())]
    sides = len(text_columns(block))
    for side, name in enumerate(("text", "text_pair")[:sides]):
        columns[name] = pa.array(written[side::sides], pa.string())
    for name, (starts, ends, texts) in spans.items():
        items = block[name].flatten()
        fields = dict(zip(items.type.names, items.flatten(), strict=True))
        fields["start"] = pa.array(offsets.of_starts(starts) - new_bounds[texts], pa.int32())
        fields["end"] = pa.array(offsets.of_ends(ends) - new_bounds[texts], pa.int32())
        if name == "words" and own_forms:
            fields[OWN_FORM] = pa.array(map(own_forms.get, range(len(items))), pa.string())
        columns[name] = struct_lists(fields, word_counts(block, name))
    return pa.RecordBatch.from_pydict(columns)


def _find_edits(
    whole: str, words: tuple[Ints, Ints, Ints], no_space: Bools, multiwords: Sequence[Multiword]
) -> tuple[list[_Edit], dict[int, str]]:
    """Return the edits in order, and the forms of the words that a multiword token replaces, by their index.

    `no_space` says which words have no space after them. It is updated for the multiword tokens.
    """
    starts, ends, texts = words
    edits = []
    own_forms: dict[int, str] = {}
    no_space_after_tokens = _has_no_space_after(pa.array([token.misc for token in multiwords]))
    for token, no_space_after in zip(multiwords, no_space_after_tokens, strict=True):
        members = range(token.first, token.first + token.words)
        forms = [whole[starts[word] : ends[word]] for word in members]
        is_spelt_by_its_words = "".join(forms) == token.form
        no_space[members[:-1]] = is_spelt_by_its_words
        no_space[members[-1]] |= no_space_after
        if not is_spelt_by_its_words:
            edits.append(_Edit(starts[members[0]], ends[members[-1]], token.form))
            own_forms.update(zip(members, forms, strict=True))
    no_space &= np.diff(texts, append=-1) == 0  # After a text's last word there is no space to remove.
    edits += [_Edit(end, end + 1, "") for end in ends[no_space].tolist()]
    return sorted(edits), own_forms


def _apply_edits(text: str, edits: Sequence[_Edit]) -> str:
    parts: list[str] = []
    done = 0
    for start, end, new in edits:
        parts += (text[done:start], new)
        done = end
    return "".join(parts) + text[done:]


class _MovedOffsets:
    """Maps offsets in a text of `length` characters to offsets in the edited text."""

    def __init__(self, edits: Sequence[_Edit], length: int) -> None:
        self._length = length
        numbers = np.array([(start, end, len(new)) for start, end, new in edits], int).reshape(-1, 3)
        self._starts, self._ends, new_lengths = numbers.T
        self._growth = offsets_of(new_lengths - (self._ends - self._starts))

    def of_starts(self, offsets: Ints) -> Ints:
        """Map the starts of spans. One inside an edit goes to the start of the new text."""
        edits_before = np.searchsorted(self._ends, offsets, "right")
        next_edit_start = np.append(self._starts, self._length)[edits_before]
        return np.asarray(np.minimum(offsets, next_edit_start) + self._growth[edits_before])

    def of_ends(self, offsets: Ints) -> Ints:
        """Map the ends of spans. One inside an edit goes to the end of the new text."""
        edits_before = np.searchsorted(self._starts, offsets)
        last_edit_end = np.append(0, self._ends)[edits_before]
        return np.asarray(np.maximum(offsets, last_edit_end) + self._growth[edits_before])


def _has_no_space_after(misc: pa.Array) -> Bools:
    if not pa.types.is_string(misc.type):
        return np.zeros(len(misc), bool)
    return np.array(pc.match_substring_regex(misc, _NO_SPACE).fill_null(False))
