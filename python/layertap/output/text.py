"""Render a sheet as plain text, for the terminal.

Users' text may be anywhere in a sheet, so every string loses the characters that a terminal would obey.
"""

from collections.abc import Iterable, Sequence

from layertap_engine.system.errors import printable
from .sheet import Cell, Sheet, Table

_CONTEXT_CHARACTERS = 55
"""How much of a quote is shown on each side of its word."""


def to_text(sheet: Sheet) -> str:
    """Return the sheet's facts and tables, with blank lines between them."""
    blocks = [_aligned_lines(sheet.facts.items(), "<<"), *map(_table_lines, sheet.tables)]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def cell_text(cell: Cell) -> str:
    """Return a cell as one line. A quote is shortened, and has its word in square brackets."""
    if isinstance(cell, str):
        return printable(cell)
    before, after = cell.before, cell.after
    if len(before) > _CONTEXT_CHARACTERS:
        before = "…" + before[-_CONTEXT_CHARACTERS:]
    if len(after) > _CONTEXT_CHARACTERS:
        after = after[:_CONTEXT_CHARACTERS] + "…"
    return printable(f"{before}[{cell.text}]{after}")


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _table_lines(table: Table) -> list[str]:
    lines = [printable(table.title)] if table.title else []
    if table.rows:
        lines += _aligned_lines([table.headers, *table.rows], table.align)
    return lines + [printable(note) for note in table.notes]


def _aligned_lines(rows: Iterable[Sequence[Cell]], align: str) -> list[str]:
    """Pad the cells into columns. They are never wrapped, so that a table survives a narrow terminal and a pipe."""
    texts = [[cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    lines = []
    for row in texts:
        cells = [f"{text:{side}{width}}" for text, side, width in zip(row, align, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines
