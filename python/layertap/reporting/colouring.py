"""Choose the dots of each sense map and their colours: by the clusters of `senses`, or by a column."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.spaces import Space
from layertap.flags.tools import ReportFlags
from layertap.output.styles import PALETTE
from layertap.stores.store import Store
from layertap.studies.senses.results import sense_name
from layertap.studies.senses.senses import senses
from layertap.views.sampling import sample_groups
from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import log_filtered
from layertap_kernels.arrays import Ints

_MAX_DOTS = 1000


@dataclass(frozen=True, eq=False)
class Colouring:
    """The dots of one word's map, in groups that each have a colour."""

    word: str
    rows: Ints
    """Each dot's row in the whole store."""
    groups: Ints
    """Each dot's group, as an index into `names`."""
    names: Sequence[str]
    palette_indices: Sequence[int]
    note: str
    """A sentence that says what the colours mean."""


def colourings_of(words: Sequence[str], vocabulary: Vocabulary, last: Space, flags: ReportFlags) -> list[Colouring]:
    """Sample each word's occurrences, and group them by the column --by, or else by their senses in `last`."""
    occurrences = (vocabulary.occurrences(np.array([vocabulary.number(word)])) for word in words)
    samples = {word: sample_groups(own, _MAX_DOTS, flags.seed)[0] for word, own in zip(words, occurrences, strict=True)}
    if flags.by:
        labels = {word: Groups.of(vocabulary.view, rows, flags.by, "by") for word, rows in samples.items()}
        return _with_shared_colours([_by_column(word, samples[word], labels[word], flags.by) for word in words])
    with log_filtered(_each_message_once()):
        return [_by_sense(word, samples[word], last, flags) for word in words]


def _by_sense(word: str, rows: Ints, space: Space, flags: ReportFlags) -> Colouring:
    """Run the study of senses itself, so that the map has the same clusters, numbers and names."""
    shared = {
        name: getattr(flags, name) for name in ("combine", "match", "method", "model", "seed", "threads", "quiet")
    }
    found = senses(Store(space.view), word=word, layers=space.layers, sites=space.site, **shared)
    (layer,) = found.layers
    groups = np.array(found.assigned)[np.searchsorted(found.rows, rows)]
    names = [sense_name(number, sense) for number, sense in enumerate(layer.senses)]
    note = f"Colours are the senses of raw layer {space.name}, clustered by {layer.method}."
    return Colouring(word, rows, groups, names, range(len(names)), note)


def _each_message_once() -> Callable[[logging.LogRecord], bool]:
    """Return a filter for repeated messages. Without it, a missing model would be reported for every word."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    return is_new


def _by_column(word: str, rows: Ints, labels: Groups, by: str) -> Colouring:
    """Give the commonest values a group each. The rest share one."""
    counts = np.bincount(labels.numbers + 1)[1:]
    kept = np.sort(np.argsort(-counts, kind="stable")[: len(PALETTE) - 1])
    is_kept = np.isin(labels.numbers, kept)
    names = [labels.names[number] for number in kept]
    if not is_kept.all():
        names.append(f"another {by}, or none")
    groups = np.where(is_kept, np.searchsorted(kept, labels.numbers), len(kept))
    return Colouring(word, rows, groups, names, range(len(names)), f"Colours show {by}.")


def _with_shared_colours(colourings: Sequence[Colouring]) -> list[Colouring]:
    """Give each label the same colour in every map, as far as the palette allows.

    Once the palette has run out, labels that are not in the same map share a colour.
    """
    usual: dict[str, int] = {}  # the palette index that each label was first given
    shared = []
    for one in colourings:
        chosen: dict[str, int] = {}
        for name in sorted(one.names, key=lambda name: name not in usual):  # the known labels first
            free = [index for index in range(len(PALETTE)) if index not in chosen.values()]
            if usual.get(name) in free:
                chosen[name] = usual[name]
            else:
                chosen[name] = min(free, key=list(usual.values()).count)  # the least used
                usual.setdefault(name, chosen[name])
        shared.append(replace(one, palette_indices=[chosen[name] for name in one.names]))
    return shared
