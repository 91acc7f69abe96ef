"""Read a list that was written into a table's cell, by JSON, Python or NumPy."""

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_ITEM = re.compile(rf"np\.\w++\(({_STRING}|[\w.+-]++)\)|({_STRING}|[\w.+-]++)")
_FLAT = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]")


def parse_list(cell: str) -> list[Any] | None:
    """None if it is no list, or one that NumPy has shortened with `...`."""
    text = cell.strip()
    text = f"[{text[1:-1]}]" if text[:1] + text[-1:] == "()" and "," in text else text  # a tuple
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        pass
    if _FLAT.fullmatch(text):  # NumPy writes no commas, so Python would run its strings together
        items = (wrapped or bare for wrapped, bare in _ITEM.findall(text))
        text = f"[{','.join('None' if item == 'nan' else item for item in items)}]"
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            value = json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list) else None
