"""Interpret the text in a cell: features such as `Number=Plur|Case=Nom`, lists that were written out, and numbers.

Numbers must be told from codes that only look like numbers, such as the senses 1.1 and 1.10.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import find_name
from layertap_kernels.arrays import Doubles
from .values import EXACT_IN_FLOAT

FEATURE_COLUMNS = ("feats", "misc", "feat", "pfeat")
"""The columns of CoNLL-U and CoNLL-2009 that hold features. Each feature is a column too, as in `feats.Number`."""

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST_ITEM = re.compile(rf"np\.\w++\(({_STRING}|[\w.+-]++)\)|({_STRING}|[\w.+-]++)")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]")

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
"""Decimals that no numbering has. One such as 1.9, 1.10, 1.11 has no zero after the point, and seldom reaches 1.40."""


def split_feature(asked: str, names: Iterable[str]) -> tuple[str, str] | None:
    """Split a name such as `feats.Number` into its column, which is one of `names`, and its feature.

    Returns None if `asked` is not such a name, or if a column has that very name.
    """
    names = list(names)
    column, _, feature = asked.partition(".")
    if not feature.strip() or not find_name(column, FEATURE_COLUMNS) or find_name(asked, names):
        return None
    name = find_name(column, names)
    return (name, feature.strip()) if name else None


def features_of(cell: object) -> dict[str, str]:
    """Return a cell's features and their values. A cell that is not text has none."""
    pairs = (item.partition("=") for item in cell.split("|")) if isinstance(cell, str) else ()
    return {name: value for name, equals, value in pairs if equals}


def value_of(cell: object, feature: str) -> str | None:
    """Return the value of one feature in a cell, or None if the cell lacks it."""
    features = features_of(cell)
    return features.get(find_name(feature, features) or "")


def has_value(value: str | None, wanted: str) -> bool:
    """Return whether a feature has the `wanted` value. One with several, as in PronType=Int,Rel, has each of them."""
    return value is not None and {*wanted.split(",")} <= {*value.split(",")}


def has_features(cell: object, wanted: str) -> bool:
    """Return whether a cell has all the features in `wanted`, such as `Number=Plur`, or else equals `wanted`."""
    features = features_of(wanted)
    return cell == wanted or (
        bool(features) and all(has_value(value_of(cell, name), one) for name, one in features.items())
    )


def parse_list(cell: str) -> list[Any] | None:
    """Return the list that JSON, Python or NumPy wrote into a cell.

    Returns None if the cell holds no list, or one that NumPy has shortened with `...`.
    """
    text = cell.strip()
    is_tuple = text.startswith("(") and text.endswith(")") and "," in text
    if is_tuple:
        text = f"[{text[1:-1]}]"
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        pass
    if _FLAT_LIST.fullmatch(text):  # NumPy writes no commas, so Python would run its strings together
        items = (wrapped or bare for wrapped, bare in _LIST_ITEM.findall(text))
        text = f"[{','.join('None' if item == 'nan' else item for item in items)}]"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of invalid escapes.
            value = json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list) else None


def words_of_name(name: str) -> list[str]:
    """Split a column's name, such as `speakerID` or `sentence_length`, into lower-case words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def names_a_code(name: str) -> bool:
    """Return whether a column's name says that it holds codes, going by its last word.

    A quantity before that word, as in `rt_item`, leaves it open, unless the last word is `id` or `code`.
    """
    *others, last = words_of_name(name)
    return bool(_CODE_NAME.fullmatch(last)) and (last in ("id", "code") or not any(map(names_a_quantity, others)))


def names_a_quantity(name: str) -> bool:
    """Return whether the last word of a column's name is a quantity, such as `length`."""
    return bool(_QUANTITY_NAME.fullmatch(words_of_name(name)[-1]))


def may_be_a_numbering(cells: pa.Array, name: str) -> bool:
    """Return whether a column of decimals could be a numbering, because nothing shows it to be a measurement."""
    return not (names_a_quantity(name) or pc.any(pc.match_substring_regex(cells, _ONLY_IN_MEASUREMENTS)).as_py())


def changed_as_float(cells: pa.Array, name: str) -> str | None:
    """Return a cell that would lose digits, or become equal to another, if the cells were converted to floats.

    The cells must use a point as their decimal mark.
    """
    cells = cells.unique().drop_null()

    def matching(pattern: str) -> pa.Array:
        return pc.match_substring_regex(cells, pattern)

    changed = pc.and_(matching(r"^-?\d+$"), pc.greater_equal(pc.abs(cells.cast(pa.float64())), float(EXACT_IN_FLOAT)))
    # A program writes a measurement with a fixed number of decimals, or else without zeros at its end.
    if may_be_a_numbering(cells, name) and (names_a_code(name) or pc.any(matching(r"\.\d$")).as_py()):
        changed = pc.or_(changed, matching(r"\.\d+0$"))
    return next(iter(cells.filter(changed)[:1].to_pylist()), None)


def may_be_thousands(cells: pa.Array, mark: str) -> bool:
    """Return whether all the cells could be whole numbers, with `mark` between their thousands."""
    return all_match(cells, f"{thousands_pattern(mark)}|{WHOLE}")


def thousands_pattern(mark: str) -> str:
    """Return the pattern of a whole number that has `mark` between its thousands."""
    return rf"-?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, f"^({pattern})$")).as_py())


def numbers_in(labels: Sequence[pa.Array]) -> Doubles:
    """Return the labels as numbers, with NaN for a label that is not a number.

    A comma is a decimal mark, unless all the commas could lie between thousands.
    """
    if all(pa.types.is_floating(one.type) or pa.types.is_integer(one.type) for one in labels):
        return np.concatenate([np.asarray(one, np.float64) for one in labels])
    coded = trimmed_texts(labels).dictionary_encode()
    texts = pc.replace_substring(coded.dictionary, ",", ".")
    is_number = pc.match_substring_regex(texts, _NUMBER)
    if may_be_thousands(coded.dictionary.filter(is_number), ","):
        is_number = pc.match_substring_regex(coded.dictionary, _NUMBER)
    return np.asarray(np.asarray(pc.if_else(is_number, texts, "nan").cast(pa.float64()))[np.asarray(coded.indices)])


def trimmed_texts(labels: Sequence[pa.Array]) -> pa.Array:
    """Return the labels as one array of texts, without white space at their ends."""
    return pc.utf8_trim_whitespace(pa.concat_arrays([one.cast(pa.large_string()) for one in labels]))
