"""Tell which of the lists beside a record's words hold a label for each word."""

import re
from collections.abc import Sequence

Sample = tuple[int, list[object]]
"""How many words a record has, and one of its lists."""

_BIO = re.compile(r"O|[BIESLU]-\S+")
_TAG_NAME = re.compile(r"(?i)(.*[ _-])?(tags?|labels?|[ux]?pos|ner|heads?|deprels?|lemmas?)")


def is_for_each_word(name: str, samples: Sequence[Sample]) -> bool:
    """If so, a list of another length is an error. A match for a text of one word may well be chance."""
    fitting = [count for count, values in samples if count == len(values)]
    if len(fitting) == len(samples) or (2 * len(fitting) >= len(samples) and max(fitting) > 1):
        return True
    values = [value for _, own in samples for value in own]
    if values and all(isinstance(value, str) and _BIO.fullmatch(value) for value in values):
        return True
    near = sum(len(own) > 1 and abs(count - len(own)) <= 2 for count, own in samples)
    return bool(_TAG_NAME.fullmatch(name)) and 2 * near > len(samples) and len({len(own) for _, own in samples}) > 1
