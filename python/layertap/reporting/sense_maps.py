"""The numbers behind the report's sense maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layertap.analysis.groups import Groups
from layertap.analysis.results import finite
from layertap.analysis.spaces import Space
from layertap.output.charts import PALETTE, Dots, Sheet
from layertap.studies.senses.clusters import by_linkage
from layertap.studies.senses.maps import plane_of, turned_towards
from layertap.views.contexts import contexts_of
from layertap.views.sampling import sample_groups
from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Doubles, Floats, Ints
from layertap_kernels.cosines import UnitSums, unit_rows

MOST_WORDS, MOST_DOTS = 40, 1000
_QUOTES = 4
_CANDIDATES, _CANDIDATE_ROWS, _LEAST_ROWS, _SUGGESTED = 40, 150, 10, 6


@dataclass(frozen=True)
class Frame:
    """One layer's map. Distances are those between unit vectors, so all frames share one scale."""

    points: list[tuple[float, float]]
    cosine: float | None
    """The mean between two of the occurrences."""
    shown: float | None
    """The share of their variance that lies in the map."""


@dataclass(frozen=True)
class Colour:
    name: str
    count: int
    typical: list[int]
    """The dots that are nearest to the mean of those with this colour."""
    place: int = 0
    """In the palette."""


@dataclass(frozen=True)
class SenseMap:
    word: str
    count: int
    contexts: list[tuple[str, str, str]]
    """For each dot: the text before the word, the word, and the text after it."""
    groups: list[int]
    """Each dot's place in `colours`."""
    colours: list[Colour]
    frames: list[list[Frame]]
    """Raw and transformed, each by layer."""


def suggest_words(vocabulary: Vocabulary, space: Space, seed: int) -> list[str]:
    """Of the commonest words of four letters or more, those that fall most clearly into clusters."""
    frequent = vocabulary.words[: vocabulary.seen(_LEAST_ROWS)]
    words = [word for word in frequent if len(word) > 3 and word.isalpha()][:_CANDIDATES] or frequent[:_CANDIDATES]
    numbers = np.array(list(map(vocabulary.number, words)), np.int64)
    rows, owners = sample_groups(vocabulary.occurrences(numbers), _CANDIDATE_ROWS, seed)
    units = unit_rows(space.reader().vectors(rows))
    scores = [by_linkage(units[owners == place], None).silhouette or 0.0 for place in range(len(words))]
    return [words[place] for place in np.argsort(np.negative(scores), kind="stable")[:_SUGGESTED]]


def sense_map(
    word: str,
    vocabulary: Vocabulary,
    variants: Sequence[Sequence[Space]],
    by: str | None,
    seed: int,
    tick: Callable[[float], None],
) -> SenseMap:
    """`variants` holds the raw spaces and the transformed ones. Colours are the raw last layer's senses, or `by`."""
    view, number = vocabulary.view, vocabulary.number(word)
    rows = sample_groups(vocabulary.occurrences(np.array([number])), MOST_DOTS, seed)[0]
    last = unit_rows(variants[0][-1].reader().vectors(rows))
    groups, names = _by_column(Groups.of(view, rows, by, "by"), by) if by else _by_sense(last)
    colours = []
    for group, name in enumerate(names):
        members = np.flatnonzero(groups == group)
        typical = members[np.argsort(-last[members] @ last[members].sum(axis=0), kind="stable")]
        colours.append(Colour(name, len(members), typical[: max(1, _QUOTES // len(names))].tolist()))

    frames, anchor = [], last @ plane_of(last)
    for spaces in variants:
        guide, backwards = anchor, []
        for space in reversed(spaces):
            guide, frame = _frame(unit_rows(space.reader().vectors(rows)), guide)
            backwards.append(frame)
            tick(1)
        frames.append(backwards[::-1])
    contexts = contexts_of(view, rows)
    texts = [(one.before, one.text, one.after) for one in map(contexts.__getitem__, rows.tolist())]
    return SenseMap(word, int(vocabulary.counts[number]), texts, groups.tolist(), colours, frames)


def with_shared_colours(maps: Sequence[SenseMap]) -> list[SenseMap]:
    """A label keeps its colour from word to word. Once the palette has run out, labels that never meet share one."""
    places, coloured = dict[str, int](), []
    for one in maps:
        own: dict[str, int] = {}
        for name in sorted((colour.name for colour in one.colours), key=lambda name: name not in places):
            free = [place for place in range(len(PALETTE)) if place not in own.values()]
            own[name] = places[name] if places.get(name) in free else min(free, key=list(places.values()).count)
            places.setdefault(name, own[name])
        coloured.append(replace(one, colours=[replace(colour, place=own[colour.name]) for colour in one.colours]))
    return coloured


def map_sheet(mapped: SenseMap, layers: Sequence[str], variants: Sequence[str], model: str) -> Sheet:
    """For a file, which has no slider: the first, the middle and the last layer."""
    names, places = [colour.name for colour in mapped.colours], sorted({0, len(layers) // 2, len(layers) - 1})
    points = np.concatenate([frames[place].points for frames in mapped.frames for place in places])
    reach, colours = 1.08 * float(np.abs(points).max()) or 0.1, [colour.place for colour in mapped.colours]
    charts = [
        Dots(
            f"Layer {layers[place]}, {variant}",
            *(frames[place].points, mapped.groups, names),
            ranges=[(-reach, reach)] * 2,
            colours=colours,
        )
        for variant, frames in zip(variants, mapped.frames, strict=True)
        for place in places
    ]
    return Sheet(f"Senses of “{mapped.word}”", model, charts)


def _frame(units: Floats, guide: Doubles) -> tuple[Doubles, Frame]:
    centred, sums = units - units.mean(axis=0), UnitSums(1, units.shape[1])
    sums.add(units, np.zeros(len(units), np.int64))
    points, variance = turned_towards(centred @ plane_of(units), guide), float(np.vdot(centred, centred))
    shown = float(np.vdot(points, points) / variance) if variance > 1e-9 else None
    return points, Frame([(x, y) for x, y in points.round(4).tolist()], finite(sums.within()[0]), shown)


def _by_sense(units: Floats) -> tuple[Ints, list[str]]:
    found = by_linkage(units, None)
    return found.labels, [f"cluster {sense}" for sense in range(len(found.centres))]


def _by_column(labels: Groups, by: str) -> tuple[Ints, list[str]]:
    """The commonest values get a colour each, and the rest share one."""
    counts = np.bincount(labels.numbers + 1)[1:]
    kept = np.sort(np.argsort(-counts, kind="stable")[: len(PALETTE) - 1])
    coloured = np.isin(labels.numbers, kept)
    names = [labels.names[number] for number in kept] + [f"another {by}, or none"] * (not coloured.all())
    return np.where(coloured, np.searchsorted(kept, labels.numbers), len(kept)), names


def settle_words(vocabulary: Vocabulary, wanted: Sequence[str], last: Space, seed: int) -> list[str]:
    """Those that are `wanted`, or else those that the store was filtered for, or else some suggestions."""
    if len(wanted) > MOST_WORDS:
        raise InputError(f"--words names {len(wanted)} words, and a page holds {MOST_WORDS}. Name fewer.")
    if wanted:
        numbers = dict.fromkeys(vocabulary.require(word, "--words") for word in wanted)
        return [vocabulary.words[number] for number in numbers]
    if vocabulary.view.contents.manifest.reading.words and len(vocabulary) <= MOST_WORDS:
        return vocabulary.words
    return suggest_words(vocabulary, last, seed)
