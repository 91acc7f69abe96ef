"""Render a sheet for a notebook, as text and as HTML. Long tables are cut short."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from layertap_engine.system.errors import counted, printable
from .sheet import Cell, Sheet, Table
from .text import cell_text, to_text

_MAX_TABLES = 12
_MAX_ROWS = 30
_MAX_COLUMNS = 16
_MAX_CHARACTERS = 200
_MAX_PREVIEW_COLUMNS = 12
_MAX_PREVIEW_CHARACTERS = 80


def to_mimebundle(sheet: Sheet) -> dict[str, str]:
    """Return the sheet in the two forms that Jupyter chooses from."""
    short = _shorten(sheet)
    return {"text/plain": f"{printable(short.title)}\n\n{to_text(short)}", "text/html": to_html(short)}


def to_html(sheet: Sheet) -> str:
    """Return the sheet's title, facts and tables as HTML, without shortening them."""
    parts = [f"<p><b>{_escape(sheet.title)}</b></p>"]
    if sheet.facts:
        rows = [_html_row(fact, "<<", "td") for fact in sheet.facts.items()]
        parts.append(f"<table>{''.join(rows)}</table>")
    for table in sheet.tables:
        if table.title:
            parts.append(f"<p>{_escape(table.title)}</p>")
        if table.rows:
            rows = [_html_row(row, table.align, "td") for row in table.rows]
            parts.append(f"<table>{_html_row(table.headers, table.align, 'th')}{''.join(rows)}</table>")
        parts += [f"<p><small>{_escape(note)}</small></p>" for note in table.notes]
    return f"<div class='tex2jax_ignore'>{''.join(parts)}</div>"


def preview_table(rows: Sequence[Mapping[str, Any]], total: int) -> Table:
    """Make a table of the first few of `total` rows. Columns that are nested, or always null, are left out."""
    names = [name for name in rows[0] if any(isinstance(row[name], str | int | float) for row in rows)]
    names = names[:_MAX_PREVIEW_COLUMNS]
    cells = [[_preview_cell(row[name]) for name in names] for row in rows]
    notes = [f"… and {counted(total - len(rows), 'more row')}"] if total > len(rows) else []
    return Table(names, cells, align="<", notes=notes)


def _preview_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return _cut(" ".join(str(value).split()), _MAX_PREVIEW_CHARACTERS)


def _shorten(sheet: Sheet) -> Sheet:
    tables = [_shorten_table(table) for table in sheet.tables[:_MAX_TABLES]]
    if hidden := len(sheet.tables) - len(tables):
        tables.append(Table([], [], notes=[f"… and {counted(hidden, 'more table')}"]))
    facts = {name: _cut(value, _MAX_CHARACTERS) for name, value in sheet.facts.items()}
    return replace(sheet, facts=facts, tables=tables)


def _shorten_table(table: Table) -> Table:
    headers = table.headers[:_MAX_COLUMNS]
    rows = [[_cut(cell_text(cell), _MAX_CHARACTERS) for cell in row[:_MAX_COLUMNS]] for row in table.rows[:_MAX_ROWS]]
    hidden = {"more row": len(table.rows) - len(rows), "more column": len(table.headers) - len(headers)}
    notes = [f"… and {counted(count, noun)}" for noun, count in hidden.items() if count]
    return replace(table, headers=headers, rows=rows, notes=[*notes, *table.notes])


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _html_row(cells: Sequence[Cell], align: str, tag: str) -> str:
    parts = []
    for cell, side in zip(cells, align, strict=True):
        style = "text-align:left" if side == "<" else "text-align:right"
        parts.append(f"<{tag} style='{style}'>{_escape(cell_text(cell))}</{tag}>")
    return f"<tr>{''.join(parts)}</tr>"


def _escape(text: str) -> str:
    """Escape markup, and isolate dollar signs, since a notebook would take the text between two for a formula."""
    return html.escape(text).replace("$", "<span>$</span>")
