"""Pass over a table's row of units, under its header, and its row of totals, at its end. Neither holds data."""

import math
import re
from collections.abc import Iterator, Mapping

from layertap_engine.corpus.record import Blank
from layertap_engine.system.errors import log
from .rows import Row

Cells = Mapping[str, str | None]

_UNIT = re.compile(
    r"(?i)[(\[].{1,20}[)\]]|[-\u2013%#]|[mµn]?s|m?sec|min|h|k?hz|db|bits?|nats?|[cmk]?m|k?g|px|years?|count|n"
)
_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|mean|average|summe|gesamt|totale|totaal):?")
_MEAN = re.compile(r"(?i)(mean|average):?")
_BATCH = 1024


def without_margins(rows: Iterator[Row], source: str) -> Iterator[Row]:
    """Each row waits for the next, which shows whether it was the first of the data, or the last."""
    held: tuple[int, Cells] | None = None
    sums: _Sums | None = None
    blanks = 0
    for row in rows:
        if isinstance(row, Blank):
            blanks += row.lines
            continue
        if held and sums is None and isinstance(row, tuple) and _are_units(held[1], row[1]):
            log.warning("%s: passing over line %d, which holds units.", source, held[0])
        elif held:
            (sums := sums or _Sums(held[1])).add(held[1])
            yield held
        held = row if isinstance(row, tuple) else None
        yield from [] if held else [row]
    if held and sums and sums.are_totalled_in(held[1]):
        log.warning("%s: passing over line %d, which holds totals.", source, held[0])
    elif held:
        yield held
    if blanks:
        yield Blank(blanks)


def _are_units(cells: Cells, below: Cells) -> bool:
    filled = _filled(cells)
    over_numbers = any(_number(below.get(name)) is not None for name in filled)
    return over_numbers and all(map(_UNIT.fullmatch, filled.values()))


class _Sums:
    """Of the columns that begin with a number."""

    def __init__(self, first: Cells) -> None:
        self._totals = {name: 0.0 for name, cell in first.items() if _number(cell) is not None}
        self._texts = _filled(first).keys() - self._totals.keys()
        self._waiting, self._count = list[Cells](), 0

    def add(self, cells: Cells) -> None:
        self._waiting.append(cells)
        if len(self._waiting) == _BATCH:
            self._add_waiting()

    def _add_waiting(self) -> None:
        for name in self._totals:
            column = [cells[name] for cells in self._waiting]
            try:
                self._totals[name] += sum(map(float, column))  # type: ignore[arg-type]
            except (TypeError, ValueError):
                self._totals[name] += sum(filter(None, map(_number, column)))
        self._count, self._waiting = self._count + len(self._waiting), []

    def are_totalled_in(self, cells: Cells) -> bool:
        """It takes two of three signs: a word such as "Total", a column's sum or mean, and a text that is missing."""
        self._add_waiting()
        filled = _filled(cells)
        numbers = {name: value for name, cell in filled.items() if (value := _number(cell)) is not None}
        words = [cell for name, cell in filled.items() if name not in numbers]
        if len(words) > 1 or not all(map(_TOTAL.fullmatch, words)):
            return False
        share = self._count if words and _MEAN.fullmatch(words[0]) else 1
        agreeing = [
            math.isclose(value, total / share, rel_tol=1e-3)
            for name, value in numbers.items()
            if (total := self._totals.get(name))
        ]
        adds_up = self._count > 1 and (any(agreeing) if words else bool(agreeing) and all(agreeing))
        return bool(words) + adds_up + bool(self._texts - filled.keys()) >= 2


def _filled(cells: Cells) -> dict[str, str]:
    return {name: cell.strip() for name, cell in cells.items() if cell and cell.strip()}


def _number(cell: str | None) -> float | None:
    try:
        value = float((cell or "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
