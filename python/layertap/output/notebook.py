"""Render a sheet for a notebook, as text and as HTML. Long tables are cut short."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from layertap_engine.system.errors import counted, printable
from .sheet import Cell, Chart, Sheet, Table
from .text import cell_text, cut, to_text
from .values import values_table

_MAX_TABLES = 12
_MAX_CHARTS = 20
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
    """Return the sheet's title, facts and tables as HTML, and the values of each chart under a fold."""
    parts = [f"<p><b>{_escape(sheet.title)}</b></p>"]
    if sheet.facts:
        rows = [_html_row(fact, "<<", "td") for fact in sheet.facts.items()]
        parts.append(f"<table>{''.join(rows)}</table>")
    parts += map(_table_html, sheet.tables)
    parts += map(_chart_html, sheet.charts)
    return f"<div class='tex2jax_ignore'>{''.join(parts)}</div>"


def _table_html(table: Table) -> str:
    parts = [f"<p>{_escape(table.title)}</p>"] if table.title else []
    if table.rows:
        rows = [_html_row(row, table.align, "td") for row in table.rows]
        parts.append(f"<table>{_html_row(table.headers, table.align, 'th')}{''.join(rows)}</table>")
    parts += [f"<p><small>{_escape(note)}</small></p>" for note in table.notes]
    return "".join(parts)


def _chart_html(chart: Chart) -> str:
    table = replace(_shorten_table(values_table(chart)), title=chart.note)
    return f"<details><summary>{_escape(chart.title)}</summary>{_table_html(table)}</details>"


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
    return cut(" ".join(str(value).split()), _MAX_PREVIEW_CHARACTERS)


def _shorten(sheet: Sheet) -> Sheet:
    tables = [_shorten_table(table) for table in sheet.tables[:_MAX_TABLES]]
    if hidden := len(sheet.tables) - len(tables):
        tables.append(Table([], [], notes=[f"… and {counted(hidden, 'more table')}"]))
    if hidden := len(sheet.charts[_MAX_CHARTS:]):
        tables.append(Table([], [], notes=[f"… and the values of {counted(hidden, 'more chart')}"]))
    facts = {name: cut(cell_text(value), _MAX_CHARACTERS) for name, value in sheet.facts.items()}
    return replace(sheet, facts=facts, tables=tables, charts=sheet.charts[:_MAX_CHARTS])


def _shorten_table(table: Table) -> Table:
    headers = table.headers[:_MAX_COLUMNS]
    rows = [[cut(cell_text(cell), _MAX_CHARACTERS) for cell in row[:_MAX_COLUMNS]] for row in table.rows[:_MAX_ROWS]]
    hidden = {"more row": len(table.rows) - len(rows), "more column": len(table.headers) - len(headers)}
    notes = [f"… and {counted(count, noun)}" for noun, count in hidden.items() if count]
    return replace(table, headers=headers, rows=rows, notes=[*notes, *table.notes])


def _html_row(cells: Sequence[Cell], align: str, tag: str) -> str:
    parts = []
    for cell, side in zip(cells, align, strict=True):
        style = "text-align:left" if side == "<" else "text-align:right"
        parts.append(f"<{tag} style='{style}'>{_escape(cell_text(cell))}</{tag}>")
    return f"<tr>{''.join(parts)}</tr>"


def _escape(text: str) -> str:
    """Escape markup, and isolate dollar signs, since a notebook would take the text between two for a formula."""
    return html.escape(text).replace("$", "<span>$</span>")
