"""Whether a target's values are classes or measurements."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.names import find_name
from layertap_engine.corpus.side_table import may_be_thousands
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Doubles

_MANY_NUMBERS = 20
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_CODE_NAME = re.compile(
    r"(id|code|class|category|cat|tag|type|sense|synset|cluster|topic|intent|genre|author|speaker|subject|participant"
    r"|item|story|record)s?"
)
_QUANTITY_NAME = re.compile(
    r"(length|len|count|depth|height|size|distance|position|index|time|rt|ms|duration|age|year|score|rating|rank"
    r"|freq|frequency|price|token|word|char|character|letter|syllable)s?"
)


def numbers_in(labels: Sequence[pa.Array]) -> Doubles:
    """NaN for what is none. A decimal comma counts, unless all the commas may lie between thousands."""
    if all(pa.types.is_floating(one.type) or pa.types.is_integer(one.type) for one in labels):
        return np.concatenate([np.asarray(one, np.float64) for one in labels])
    coded = _texts(labels).dictionary_encode()
    texts = pc.replace_substring(coded.dictionary, ",", ".")
    is_number = pc.match_substring_regex(texts, _NUMBER)
    if may_be_thousands(coded.dictionary.filter(is_number), ","):
        is_number = pc.match_substring_regex(coded.dictionary, _NUMBER)
    return np.asarray(np.asarray(pc.if_else(is_number, texts, "nan").cast(pa.float64()))[np.asarray(coded.indices)])


def are_measurements(labels: Sequence[pa.Array], target: str, columns: Sequence[str]) -> bool:
    """Numbers count even if a file has them as text, or beside a few such as NA. The store has these `columns`.

    Many whole numbers are measurements too, unless they are codes. Where they could be either, it raises.
    """
    values = numbers_in(labels)
    distinct = np.unique(values[np.isfinite(values)] if np.isfinite(values).mean() > 0.5 else [])
    if np.any(distinct % 1) or len(distinct) <= _MANY_NUMBERS:
        return bool(np.any(distinct % 1))
    noun = ["", *re.findall(r"[A-Z]?[a-z]+|[A-Z]+", target)][-1].lower()
    is_padded = pc.any(pc.match_substring_regex(_texts(labels), r"^0\d")).as_py()
    if is_padded or _CODE_NAME.fullmatch(noun) or find_name(f"{target}_name", columns):
        return False
    is_numbering = distinct[0] in (0, 1) and len(distinct) >= 0.8 * distinct[-1]
    if _QUANTITY_NAME.fullmatch(noun) or is_numbering == (noun in ("label", "labels")):
        return noun not in ("label", "labels")
    raise InputError(
        f"{target} holds {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}, which could be "
        "measurements or the numbers of classes. Say which, with --task regress or --task classify."
    )


def _texts(labels: Sequence[pa.Array]) -> pa.Array:
    return pc.utf8_trim_whitespace(pa.concat_arrays([one.cast(pa.large_string()) for one in labels]))
