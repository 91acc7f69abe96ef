"""Tell the numbers in a column of text from codes that only look like numbers, such as the senses 1.1 and 1.10."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_kernels.arrays import Doubles
from .values import EXACT_IN_FLOAT

WHOLE = r"[-+]?(0|[1-9]\d{0,17})"
DECIMAL = rf"({WHOLE}\.\d*|{WHOLE}|[-+]?\.\d+)([eE][-+]?\d+)?|[-+]?[iI]nf"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_CODE_NAME = re.compile(
    r"(id|code|class|category|cat|tag|type|sense|synset|cluster|topic|intent|genre|author|speaker|subject|participant"
    r"|item|story|record|version|section|chapter|verse)s?"
)
_QUANTITY_NAME = re.compile(
    r"(length|len|count|depth|height|size|distance|position|index|time|rt|ms|duration|age|year|score|rating|rank"
    r"|freq|frequency|price)s?|tokens|words|chars|characters|letters|syllables"
)
_ONLY_IN_MEASUREMENTS = r"\.(0\d|[4-9]\d|\d{3})|[eE]-"
"""A numbering such as 1.9, 1.10, 1.11 has no zero after the point, and seldom goes as far as 1.40."""


def words_of_name(name: str) -> list[str]:
    """Of a column's name, such as `speakerID` or `sentence_length`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def names_a_code(name: str) -> bool:
    """By its last word. But `word_id` is a code and `rt_item` may be none, so a quantity before it leaves that open."""
    *others, last = words_of_name(name)
    return bool(_CODE_NAME.fullmatch(last)) and (last in ("id", "code") or not any(map(names_a_quantity, others)))


def names_a_quantity(name: str) -> bool:
    return bool(_QUANTITY_NAME.fullmatch(words_of_name(name)[-1]))


def may_be_a_numbering(cells: pa.Array, name: str) -> bool:
    """Of a column of numbers with decimal points: whether it is not plainly a measurement."""
    return not (names_a_quantity(name) or pc.any(pc.match_substring_regex(cells, _ONLY_IN_MEASUREMENTS)).as_py())


def spoilt_as_float(cells: pa.Array, name: str) -> str | None:
    """A cell that would lose digits, or become equal to another, if these were floats. They have decimal points."""
    cells = cells.unique().drop_null()

    def matching(pattern: str) -> pa.Array:
        return pc.match_substring_regex(cells, pattern)

    spoilt = pc.and_(matching(r"^-?\d+$"), pc.greater_equal(pc.abs(cells.cast(pa.float64())), float(EXACT_IN_FLOAT)))
    # A program writes a measurement with a fixed number of decimals, or else without zeros at its end.
    if may_be_a_numbering(cells, name) and (names_a_code(name) or pc.any(matching(r"\.\d$")).as_py()):
        spoilt = pc.or_(spoilt, matching(r"\.\d+0$"))
    return next(iter(cells.filter(spoilt)[:1].to_pylist()), None)


def may_be_thousands(cells: pa.Array, mark: str) -> bool:
    """Whether all of these texts could be whole numbers, with `mark` between their thousands."""
    return all_match(cells, f"{grouped(mark)}|{WHOLE}")


def grouped(mark: str) -> str:
    return rf"-?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, f"^({pattern})$")).as_py())


def numbers_in(labels: Sequence[pa.Array]) -> Doubles:
    """NaN for what is none. A decimal comma counts, unless all the commas may lie between thousands."""
    if all(pa.types.is_floating(one.type) or pa.types.is_integer(one.type) for one in labels):
        return np.concatenate([np.asarray(one, np.float64) for one in labels])
    coded = trimmed_texts(labels).dictionary_encode()
    texts = pc.replace_substring(coded.dictionary, ",", ".")
    is_number = pc.match_substring_regex(texts, _NUMBER)
    if may_be_thousands(coded.dictionary.filter(is_number), ","):
        is_number = pc.match_substring_regex(coded.dictionary, _NUMBER)
    return np.asarray(np.asarray(pc.if_else(is_number, texts, "nan").cast(pa.float64()))[np.asarray(coded.indices)])


def trimmed_texts(labels: Sequence[pa.Array]) -> pa.Array:
    return pc.utf8_trim_whitespace(pa.concat_arrays([one.cast(pa.large_string()) for one in labels]))
