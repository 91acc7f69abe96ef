"""Join a treebank's words as they were written: with no space where it says SpaceAfter=No, and "du" for "de le"."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.names import find_name
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of
from .block import LISTS, OWN_FORM, laid_out, nested, text_bounds, text_columns, word_counts
from .record import Multiword, Record

MISC = "misc"
_NO_SPACE = r"(?i)\bSpaceAfter\W+No\b"
"""Also as `datasets` writes it: {'SpaceAfter': 'No'}."""


def multiwords_of(records: Sequence[Record], block: pa.RecordBatch) -> Iterator[Multiword]:
    """Those of the block's records, with their words numbered through the block."""
    for record, first in zip(records, offsets_of(word_counts(block)).tolist(), strict=False):
        yield from (one._replace(first=first + one.first) for one in record.multiwords)


def as_written(block: pa.RecordBatch, multiwords: Iterable[Multiword]) -> pa.RecordBatch:
    """The block, whose given words are joined by spaces, with its texts as written and its offsets moved to match.

    A multiword token that its words do not spell takes their place. They all get its span, and keep their own forms.
    """
    words, multiwords = block["words"].flatten(), list(multiwords)
    misc = find_name(MISC, words.type.names)
    glued = _is_glued(words.field(misc)) if misc else np.zeros(len(words), bool)
    if not (multiwords or glued.any()):
        return block
    # All texts are laid end to end, a character apart, so that one list of edits serves them all.
    sides = len(text_columns(block))
    whole = "".join(
        f"{text}\n" for texts in zip(*(one.to_pylist() for one in text_columns(block)), strict=True) for text in texts
    )
    bounds = text_bounds(block)
    spans = {name: laid_out(block, name, bounds) for name in LISTS if name in block.schema.names}
    starts, ends, texts = spans["words"]

    edits, own_forms = list[tuple[int, int, str]](), dict[int, str]()
    for token, is_glued in zip(multiwords, _is_glued(pa.array([one.misc for one in multiwords])), strict=True):
        members = range(token.first, token.first + token.words)
        forms = [whole[starts[word] : ends[word]] for word in members]
        is_spelt = "".join(forms) == token.form
        glued[members[:-1]], glued[members[-1]] = is_spelt, is_glued or glued[members[-1]]
        if not is_spelt:
            edits.append((starts[members[0]], ends[members[-1]], token.form))
            own_forms.update(zip(members, forms, strict=True))
    glued &= np.diff(texts, append=-1) == 0  # after a text's last word there is no space to remove
    edits = sorted([*edits, *((end, end + 1, "") for end in ends[glued].tolist())])

    edit_starts, edit_ends, sizes = (
        np.array([(start, end, len(new)) for start, end, new in edits], int).reshape(-1, 3).T
    )
    untouched = map(slice, [0, *edit_ends.tolist()], [*edit_starts.tolist(), None])
    whole = "".join(whole[kept] + new for kept, new in zip(untouched, [*(new for *_, new in edits), ""], strict=True))
    growth = offsets_of(sizes - (edit_ends - edit_starts))

    def moved(places: Ints, *, is_end: bool) -> Ints:
        """A place inside an edit goes to the start of the new text, or as an end to its end."""
        done = np.searchsorted(edit_starts, places) if is_end else np.searchsorted(edit_ends, places, "right")
        nearest = np.append(0, edit_ends)[done] if is_end else np.append(edit_starts, bounds[-1])[done]
        return np.asarray((np.maximum if is_end else np.minimum)(places, nearest) + growth[done])

    bases = moved(bounds, is_end=False)
    written = [whole[start : stop - 1] for start, stop in zip(bases.tolist(), bases[1:].tolist(), strict=False)]
    columns = {name: block[name] for name in block.schema.names}
    for side, name in enumerate(("text", "text_pair")[:sides]):
        columns[name] = pa.array(written[side::sides], pa.string())
    for name, (starts, ends, texts) in spans.items():
        fields = dict(zip((items := block[name].flatten()).type.names, items.flatten(), strict=True))
        fields["start"] = pa.array(moved(starts, is_end=False) - bases[texts], pa.int32())
        fields["end"] = pa.array(moved(ends, is_end=True) - bases[texts], pa.int32())
        if name == "words" and own_forms:
            fields[OWN_FORM] = pa.array(map(own_forms.get, range(len(items))), pa.string())
        columns[name] = nested(fields, word_counts(block, name))
    return pa.RecordBatch.from_pydict(columns)


def _is_glued(misc: pa.Array) -> Bools:
    if not pa.types.is_string(misc.type):
        return np.zeros(len(misc), bool)
    return np.array(pc.match_substring_regex(misc, _NO_SPACE).fill_null(False))
