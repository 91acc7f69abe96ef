"""What the readers of named fields yield, before it is settled which field is the text."""

from typing import Any

from layertap_engine.corpus.record import MAX_NESTING, Blank, Fault

TOO_DEEP = f"nests lists or objects over {MAX_NESTING} deep. Flatten it."
SURROGATE = "holds a lone surrogate, which is half of a character. Fix the program that wrote it, or remove it."

Row = tuple[int, Any] | Fault | Blank
"""A line number, with a string, a list of words or a dictionary; or else as an `Item`."""


def check_value(value: Any, line: int) -> Fault | None:
    """The fault, if `value` is nested too deep or holds a string that is not text."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        try:
            "".join(one for one in level if isinstance(one, str)).encode()
        except UnicodeEncodeError:
            return Fault(line, SURROGATE)
        if not (nested := [one for one in level if isinstance(one, list | dict)]):
            return None
        level = [inner for one in nested for inner in ([*one, *one.values()] if isinstance(one, dict) else one)]
    return Fault(line, TOO_DEEP)
