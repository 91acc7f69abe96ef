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
_UNIT_OF_TEXT = re.compile(r"(?i)[-\u2013]|text|string|units?")
_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal):?")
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
    """Units stand above numbers. Above a text there is nothing, or a word for it."""
    filled, numeric = _filled(cells), {name for name, cell in below.items() if _number(cell) is not None}
    fitting = ((_UNIT if name in numeric else _UNIT_OF_TEXT).fullmatch(cell) for name, cell in filled.items())
    return bool(numeric & filled.keys()) and len(numeric) < len(below) and all(fitting)


class _Sums:
    """Of the columns that begin with a number."""

    def __init__(self, first: Cells) -> None:
        self._figures = {name: (0.0, math.inf, -math.inf) for name, cell in first.items() if _number(cell) is not None}
        """The sum, the least value and the greatest."""
        self._texts = _filled(first).keys() - self._figures.keys()
        self._waiting, self._count = list[Cells](), 0

    def add(self, cells: Cells) -> None:
        self._waiting.append(cells)
        if len(self._waiting) == _BATCH:
            self._add_waiting()

    def _add_waiting(self) -> None:
        for name, (total, least, most) in self._figures.items():
            column = [cells[name] or "" for cells in self._waiting]
            try:
                values = list(map(float, column))
            except ValueError:
                values = [value for cell in column if (value := _number(cell)) is not None]
            self._figures[name] = total + sum(values), min([least, *values]), max([most, *values])
        self._count, self._waiting = self._count + len(self._waiting), []

    def are_totalled_in(self, cells: Cells) -> bool:
        """Its numbers must bear that out, since "total" and "mean" are ordinary words too."""
        self._add_waiting()
        filled = _filled(cells)
        numbers = {name: value for name, cell in filled.items() if (value := _number(cell)) is not None}
        word, lacks_text = " ".join(filled[name] for name in filled if name not in numbers), self._texts - {*filled}
        sums, means = [], []
        for name, value in numbers.items():
            total, least, most = self._figures.get(name, (math.nan,) * 3)
            sums.append(math.isclose(value, total, rel_tol=1e-3) and not least <= total <= most)
            means.append(math.isclose(value, total / self._count, rel_tol=1e-3) and least < most)
        if _MEAN.fullmatch(word):
            return sum(means) + bool(lacks_text) > 1 and all(means)
        return any(sums) if _TOTAL.fullmatch(word) else bool(not word and lacks_text and sums and all(sums))


def _filled(cells: Cells) -> dict[str, str]:
    return {name: cell.strip() for name, cell in cells.items() if cell and cell.strip()}


def _number(cell: str | None) -> float | None:
    try:
        value = float((cell or "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
