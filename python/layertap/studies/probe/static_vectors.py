"""Read word vectors in the text format of fastText, word2vec and GloVe."""

from collections.abc import Collection, Sequence

import numpy as np

from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Bools, Floats

_SHAPE = "Give a text file with a word and its numbers on each line, such as fastText's .vec and not its .bin."


def static_vectors(name: str, words: Sequence[str]) -> tuple[Floats, Bools]:
    """A vector for each word, or for its lower case, or else zeros; and which were found. Only those are parsed."""
    vectors = _read(name, {*words, *map(str.lower, words)})
    if not vectors:
        raise InputError(f"{name} has none of the corpus's words. Check its language. {_SHAPE}")
    matches = [vectors.get(word, vectors.get(word.lower())) for word in words]
    zeros = np.zeros_like(next(iter(vectors.values())))
    found = np.array([match is not None for match in matches])
    return np.stack([zeros if match is None else match for match in matches]), found


def _read(name: str, wanted: Collection[str]) -> dict[str, Floats]:
    vectors: dict[str, Floats] = {}
    width, promised, count = 0, None, 0
    for number, line in Source.named(name).filled_lines():
        if isinstance(line, Fault):
            if not count:
                raise InputError(f"{name}, line {number} is not UTF-8 text. {_SHAPE}")
            count += 1  # word2vec cuts long words in the middle of a character
            continue
        if not (line := line.replace("\t", " ").strip(" ")):
            continue
        if not width:
            fields = line.split(" ")
            if len(fields) == 2 and all(map(str.isdecimal, fields)):
                promised, width = map(int, fields)
                continue
            width = len(line.split()) - 1
        count += 1
        if line[: line.find(" ")] in wanted:
            word, *numbers = line.rsplit(None, width)
            vector = _parse(numbers, width)
            if vector is None or _parse(word.split(" ")[1:], word.count(" ") or -1) is not None:
                raise InputError(f"{name}, line {number} does not hold a word and {width} finite numbers. {_SHAPE}")
            vectors.setdefault(word, vector)
    if promised is not None and count < promised:
        log.warning("%s should have %d words, and has %d. It may have been cut short.", name, promised, count)
    return vectors


def _parse(numbers: Sequence[str], width: int) -> Floats | None:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(numbers, np.float32)
    except ValueError:
        return None
    return vector if 0 < len(vector) == width and np.isfinite(vector).all() else None
