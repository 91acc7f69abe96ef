"""Parse `--control`, and make the inputs of the controls that read files: other stores, and static word vectors."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from layertap.analysis.probing.inputs import Featurizer, MemoryReader, VectorInputs, standardising_recipe
from layertap.analysis.probing.task import ProbeTask
from layertap.analysis.probing.train import MakeInputs
from layertap.analysis.spaces import Space
from layertap.analysis.splits import TrainDevTest
from layertap.stores.store import view_of
from layertap.views.choices import Join
from layertap.views.compatibility import check_alike, row_difference
from layertap.views.view import View
from layertap_engine.config.choices import as_list
from layertap_engine.config.layers import Site, format_layers
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Floats
from layertap_kernels.featurize import FeatureRecipe
from layertap_kernels.ragged import owners

_WORDS_AT_A_TIME = 1 << 14
_FORMAT_REMEDY = "Give a text file with a word and its numbers on each line, such as fastText's .vec and not its .bin."


def parse_controls(control: str | Iterable[str]) -> list[str]:
    """Return the distinct controls, and refuse any that is of no known kind."""
    names = list(dict.fromkeys(as_list(control)))
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"identity|task|(vectors|store):.+", name)):
            raise InputError(f"--control cannot be {name!r}. Choose from: identity, task, vectors:FILE, store:PATH.")
    return names


@dataclass(frozen=True, eq=False)
class ControlStores:
    """The stores of one `--control store:PATH`. They have the same rows as the probed stores."""

    views: dict[str, View]
    """A view for each split that has a store."""
    fixed_layers: tuple[int, ...] | None
    """The layers with which every probed layer is compared. If None, each is compared with the same layer here."""

    def layers_for(self, space: Space) -> tuple[Site, tuple[int, ...]]:
        """Return the control's site and layers with which a probed `space` is compared."""
        train = self.views["train"]
        layers = self.fixed_layers or space.layers
        has_one_site = self.fixed_layers and (len(train.options.taps) == 1 or self.fixed_layers == (0,))
        site = train.site if has_one_site else space.site
        for view in self.views.values():
            if missing := sorted(set(layers) - set(view.at(site).layers)):
                raise InputError(
                    f"The control {view.name} has no layer {missing[0]}. "
                    f"Choose one of {format_layers(view.layers)} with store:PATH@LAYER."
                )
        return site, layers

    def vectors(
        self, featurizer: Featurizer, site: Site, layers: Sequence[int], splits: TrainDevTest
    ) -> list[VectorInputs]:
        """Return the inputs of the same examples, read from the control's stores."""
        return featurizer.vectors(site, layers, [replace(split, view=self.views[split.source]) for split in splits])


def open_control_stores(control: str, views: Mapping[str, View]) -> ControlStores:
    """Open `store:PATH` or `store:TRAIN,DEV,TEST`, with or without `@LAYER`, and check that its rows match."""
    # A path that exists is taken as it is, even if it has an @ or a comma.
    text, layer = control.removeprefix("store:"), None
    with_layer = re.fullmatch(r"(.+)@(-?\d+)", text)
    if with_layer and not Path(text).exists():
        text, layer = with_layer[1], int(with_layer[2])
    paths = text.split(",") if "," in text and not Path(text).exists() else [text] * len(views)

    give_each = f"Give a control for each store, as in store:{','.join(views).upper()}."
    if len(paths) != len(views):
        raise InputError(f"--control {control} names {len(paths)} stores, and the probe has {len(views)}. {give_each}")
    others = {split: view_of(path) for split, path in zip(views, paths, strict=True)}
    for split, other in others.items():
        if difference := row_difference(views[split].whole, other):
            remedy = give_each if len(views) > 1 else "Extract the same input with the same --unit and filters."
            raise InputError(
                f"The control {other.name} has other rows than {views[split].name}: {difference}. {remedy}"
            )
    check_alike(list(others.values()))

    train = others["train"]
    if layer is not None:
        return ControlStores(others, train.resolve(layer))
    has_one_layer = len(train.options.taps) == 1
    return ControlStores(others, train.layers if has_one_layer else None)


def static_vector_inputs(control: str, task: ProbeTask, join: Join) -> MakeInputs:
    """Read the file of `vectors:FILE`. A span or a sentence gets the mean of those of its words that have a vector."""
    file = control.removeprefix("vectors:")
    vocabulary, word_ids, offsets = task.words_of_texts
    word_vectors, has_vector = _look_up(file, vocabulary)
    lengths = np.diff(offsets)
    text_of_word = owners(lengths)

    text_vectors = np.zeros((len(task.texts), word_vectors.shape[1]), np.float32)
    for start in range(0, len(word_ids), _WORDS_AT_A_TIME):
        words = slice(start, start + _WORDS_AT_A_TIME)
        np.add.at(text_vectors, text_of_word[words], word_vectors[word_ids[words]])
    words_found = np.bincount(text_of_word, has_vector[word_ids], len(text_vectors))
    text_vectors /= np.maximum(words_found, 1)[:, None]
    coverage = 100 * words_found[task.text_ids].sum() / lengths[task.text_ids].sum()
    log.info("%s covers %.1f%% of the words.", file, coverage)

    unscaled = FeatureRecipe(np.zeros_like(text_vectors[:1]), np.ones_like(text_vectors[:1]), join=join)

    def make_inputs(splits: TrainDevTest) -> list[VectorInputs]:
        recipe = standardising_recipe(MemoryReader(text_vectors, unscaled), task.text_ids[splits.train.indices])
        return [VectorInputs((MemoryReader(text_vectors, recipe),), task.text_ids[split.indices]) for split in splits]

    return make_inputs


def _look_up(file: str, words: Sequence[str]) -> tuple[Floats, Bools]:
    """Return a vector for each word, and whether it was found. A missing word is tried in lower case, and then zero."""
    vectors = _read_vectors(file, {*words, *map(str.lower, words)})
    if not vectors:
        raise InputError(f"{file} has none of the corpus's words. Check its language. {_FORMAT_REMEDY}")
    matches = [vectors.get(word, vectors.get(word.lower())) for word in words]
    zeros = np.zeros_like(next(iter(vectors.values())))
    found = np.array([match is not None for match in matches])
    return np.stack([zeros if match is None else match for match in matches]), found


def _read_vectors(file: str, wanted: Collection[str]) -> dict[str, Floats]:
    """Read the text format of fastText, word2vec and GloVe. Only the lines of the `wanted` words are parsed."""
    vectors: dict[str, Floats] = {}
    width = count = 0
    count_in_header = None
    for number, line in Source.named(file).filled_lines():
        if isinstance(line, Fault):
            if not count:
                raise InputError(f"{file}, line {number} is not UTF-8 text. {_FORMAT_REMEDY}")
            count += 1  # word2vec cuts long words in the middle of a character
            continue
        line = line.replace("\t", " ").strip(" ")
        if not line:
            continue
        if not width:  # the first line is a header of two numbers, except in GloVe's files
            fields = line.split(" ")
            if len(fields) == 2 and all(field.isdecimal() for field in fields):
                count_in_header, width = map(int, fields)
                continue
            width = len(line.split()) - 1
        count += 1
        if line[: line.find(" ")] in wanted:
            word, *numbers = line.rsplit(None, width)
            vector = _parse_numbers(numbers)
            # A word may contain spaces. But if all that follows them is numbers, the line has too many numbers.
            has_extra_numbers = _parse_numbers(word.split(" ")[1:]) is not None
            if vector is None or len(vector) != width or has_extra_numbers:
                raise InputError(
                    f"{file}, line {number} does not hold a word and {width} finite numbers. {_FORMAT_REMEDY}"
                )
            vectors.setdefault(word, vector)
    if count_in_header is not None and count < count_in_header:
        log.warning("%s should have %d words, and has %d. It may have been cut short.", file, count_in_header, count)
    return vectors


def _parse_numbers(texts: Sequence[str]) -> Floats | None:
    """Return the numbers, or None if there are none or if any text is not a finite float32."""
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(texts, np.float32)
    except ValueError:
        return None
    return numbers if len(numbers) and np.isfinite(numbers).all() else None
