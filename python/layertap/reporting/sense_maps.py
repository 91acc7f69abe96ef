"""Compute the report's sense maps. A map has a dot for each occurrence of a word, and a frame for each layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from layertap.analysis.clusters import by_linkage
from layertap.analysis.results import finite
from layertap.analysis.spaces import Space
from layertap.output.sheet import Scatter, Sheet
from layertap.output.styles import style_of
from layertap.studies.senses.induction import principal_plane, rotate_towards
from layertap.studies.senses.results import MAP_NOTE
from layertap.views.contexts import contexts_of
from layertap.views.sampling import sample_groups
from layertap.views.vocabulary import Vocabulary
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Doubles, Floats
from layertap_kernels.cosines import UnitSums, unit_rows
from .colouring import Colouring
from .headings import file_stem

_MAX_WORDS = 40
_QUOTES = 4
"""How many sentences the legend quotes, shared among its colours."""

# To suggest words, cluster a sample of each frequent word's occurrences, and keep those with the clearest clusters.
_CANDIDATES = 40
_ROWS_PER_CANDIDATE = 150
_MIN_OCCURRENCES = 10
_SUGGESTIONS = 6


@dataclass(frozen=True)
class Frame:
    """One layer's map. Distances are those between unit vectors, so all frames share one scale."""

    points: list[tuple[float, float]]
    cosine: float | None
    """The mean cosine between two of the occurrences."""
    explained: float | None
    """The share of the occurrences' variance that lies in the map's plane."""


@dataclass(frozen=True)
class Colour:
    """One entry of a map's legend: a sense, or a value of the column `by`."""

    name: str
    count: int
    typical: list[int]
    """The dots that are nearest to the mean of those with this colour."""
    palette_index: int


@dataclass(frozen=True)
class SenseMap:
    word: str
    count: int
    """How often the word occurs. The dots may be only a sample."""
    contexts: list[tuple[str, str, str]]
    """For each dot: the text before the word, the word, and the text after it."""
    groups: list[int]
    """For each dot, its index into `colours`."""
    colours: list[Colour]
    frames: list[list[Frame]]
    """A frame for each layer: first a list for the raw vectors, and then one for each transform."""
    colours_note: str


def choose_words(vocabulary: Vocabulary, wanted: Sequence[str], last: Space, seed: int) -> list[str]:
    """Return the words to map: those `wanted`, or else those that the store was filtered for, or else suggestions."""
    if len(wanted) > _MAX_WORDS:
        raise InputError(f"--words names {len(wanted)} words, and a page holds {_MAX_WORDS}. Name fewer.")
    if wanted:
        numbers = dict.fromkeys(vocabulary.require(word, "--words") for word in wanted)
        return [vocabulary.words[number] for number in numbers]
    if vocabulary.view.contents.manifest.reading.words and len(vocabulary) <= _MAX_WORDS:
        return vocabulary.words
    return _suggest_words(vocabulary, last, seed)


def _suggest_words(vocabulary: Vocabulary, space: Space, seed: int) -> list[str]:
    """Return the words that fall most clearly into clusters, among the commonest with four letters or more."""
    frequent = vocabulary.words[: vocabulary.seen(_MIN_OCCURRENCES)]
    words = [word for word in frequent if len(word) > 3 and word.isalpha()][:_CANDIDATES] or frequent[:_CANDIDATES]
    numbers = np.array(list(map(vocabulary.number, words)), np.int64)
    rows, word_of_row = sample_groups(vocabulary.occurrences(numbers), _ROWS_PER_CANDIDATE, seed)
    units = unit_rows(space.reader().vectors(rows))
    scores = [by_linkage(units[word_of_row == index], None).silhouette or 0.0 for index in range(len(words))]
    return [words[index] for index in np.argsort(np.negative(scores), kind="stable")[:_SUGGESTIONS]]


def sense_map(
    colouring: Colouring, vocabulary: Vocabulary, variants: Sequence[Sequence[Space]], tick: Callable[[float], None]
) -> SenseMap:
    """Map one word in every layer. `variants` holds the raw spaces, and then those under each transform."""
    word, rows, groups, names = colouring.word, colouring.rows, colouring.groups, colouring.names
    last = unit_rows(variants[0][-1].reader().vectors(rows))
    colours = []
    for group, (name, palette_index) in enumerate(zip(names, colouring.palette_indices, strict=True)):
        members = np.flatnonzero(groups == group)
        typical = members[np.argsort(-last[members] @ last[members].sum(axis=0), kind="stable")]
        colours.append(Colour(name, len(members), typical[: max(1, _QUOTES // len(names))].tolist(), palette_index))

    # From the last layer down, each frame is rotated to match the one above, so that the slider moves dots smoothly.
    frames = []
    last_points = last @ principal_plane(last)
    for spaces in variants:
        points = last_points
        backwards = []
        for space in reversed(spaces):
            points, frame = _frame(unit_rows(space.reader().vectors(rows)), points)
            backwards.append(frame)
            tick(1)
        frames.append(backwards[::-1])
    by_row = contexts_of(vocabulary.view, rows)
    contexts = [(by_row[row].before, by_row[row].text, by_row[row].after) for row in rows.tolist()]
    count = int(vocabulary.counts[vocabulary.number(word)])
    return SenseMap(word, count, contexts, groups.tolist(), colours, frames, colouring.note)


def _frame(units: Floats, points_above: Doubles) -> tuple[Doubles, Frame]:
    """Project one layer onto its plane, rotated to match `points_above`. Returns the unrounded points too."""
    centred = units - units.mean(axis=0)
    points = rotate_towards(centred @ principal_plane(units), points_above)
    variance = float(np.vdot(centred, centred))
    explained = float(np.vdot(points, points) / variance) if variance > 1e-9 else None
    sums = UnitSums(1, units.shape[1])
    sums.add(units, np.zeros(len(units), np.int64))
    return points, Frame([(x, y) for x, y in points.round(4).tolist()], finite(sums.within()[0]), explained)


def map_data(word_map: SenseMap, number: int) -> dict[str, object]:
    """Describe a map for the page's script."""
    styles = [style_of(colour.name, colour.palette_index) for colour in word_map.colours]
    return vars(word_map) | {"styles": styles, "file": file_stem(number, f"map of {word_map.word}")}


def map_sheet(word_map: SenseMap, layers: Sequence[str], variants: Sequence[str], model: str) -> Sheet:
    """Describe a map for a figure. A figure has no slider, so it shows the first, the middle and the last layer."""
    shown = sorted({0, len(layers) // 2, len(layers) - 1})
    points = np.concatenate([frames[index].points for frames in word_map.frames for index in shown])
    limit = 1.08 * float(np.abs(points).max()) or 0.1
    charts = [
        Scatter(
            f"Layer {layers[index]}, {variant}",
            frames[index].points,
            word_map.groups,
            names=[colour.name for colour in word_map.colours],
            note=f"{MAP_NOTE} {word_map.colours_note}",
            ranges=[(-limit, limit), (-limit, limit)],
            colours=[colour.palette_index for colour in word_map.colours],
        )
        for variant, frames in zip(variants, word_map.frames, strict=True)
        for index in shown
    ]
    return Sheet(f"Sense map of “{word_map.word}”", charts=charts, caption=model)
