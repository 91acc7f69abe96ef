"""Whether a target's values are classes or measurements."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.names import find_name
from layertap_engine.corpus.numerals import (
    may_be_a_numbering,
    names_a_code,
    names_a_quantity,
    numbers_in,
    spoilt_as_float,
    trimmed_texts,
    words_of_name,
)
from layertap_engine.system.errors import InputError, log

_MANY_NUMBERS = 20
_TAKEN_FOR_CODES = "The numbers in %s are taken for the codes of classes. If they are not, give --task regress."


def are_measurements(labels: Sequence[pa.Array], target: str, columns: Sequence[str]) -> bool:
    """Numbers count even if a file has them as text, or beside a few such as NA. The store has these `columns`.

    Many whole numbers are measurements too, unless they are codes. Where they could be either, it raises.
    """
    values = numbers_in(labels)
    distinct = np.unique(values[np.isfinite(values)] if np.isfinite(values).mean() > 0.5 else [])
    if np.any(distinct % 1):
        texts = pc.replace_substring(trimmed_texts(labels).filter(np.isfinite(values)), ",", ".")
        is_numbered = (names_a_code(target) and may_be_a_numbering(texts, target)) or spoilt_as_float(texts, target)
        if labels[0].type != pa.string() or not is_numbered:
            return True
        log.info(_TAKEN_FOR_CODES, target)
        return False
    if len(distinct) <= _MANY_NUMBERS:
        return False
    is_padded = pc.any(pc.match_substring_regex(trimmed_texts(labels), r"^0\d")).as_py()
    if is_padded or names_a_code(target) or find_name(f"{target}_name", columns):
        log.info(_TAKEN_FOR_CODES, target)
        return False
    is_numbering = distinct[0] in (0, 1) and len(distinct) >= 0.8 * distinct[-1]
    if words_of_name(target)[-1] in ("label", "labels"):
        if is_numbering:
            return False
    elif names_a_quantity(target) or not is_numbering:
        return True
    raise InputError(
        f"{target} holds {len(distinct):,} whole numbers from {distinct[0]:.0f} to {distinct[-1]:.0f}, which could be "
        "measurements or the numbers of classes. Say which, with --task regress or --task classify."
    )
