"""A result's short form in a notebook: its plain fields, and a table for each list of layers or the like."""

import dataclasses
import html
from collections.abc import Mapping, Sequence
from typing import Any

_ROWS, _COLUMNS, _CHARACTERS = 30, 12, 80

Table = Sequence[Sequence[str]]
"""Its first row names the columns."""


class Shown:
    """For a dataclass."""

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        facts, tables = {}, {}
        for name, value in _fields(self).items():
            if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
                tables[name] = table_of([_fields(one) for one in value[:_ROWS]], len(value))
            elif value is not None and value != ():
                facts[name] = value
        return bundle(type(self).__name__, facts, tables)


def table_of(rows: Sequence[Mapping[str, Any]], total: int) -> Table:
    """Of the first `rows` of so many. It leaves out what is nested, or always missing."""
    names = [name for name in rows[0] if any(isinstance(row[name], str | int | float) for row in rows)][:_COLUMNS]
    rest = [[f"and {total - len(rows):,} more", *[""] * (len(names) - 1)]] * (total > len(rows))
    return [names, *([_short(row[name]) for name in names] for row in rows), *rest]


def bundle(title: str, facts: Mapping[str, object], tables: Mapping[str, Table]) -> dict[str, str]:
    """As plain text and as HTML."""
    captioned = [(title, [[name, _short(value)] for name, value in facts.items()]), *tables.items()]
    texts, pages = [], []
    for number, (caption, rows) in enumerate(captioned):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        texts.append("\n".join([caption, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]))
        lines = (_html_row(row, "th" if number and not place else "td") for place, row in enumerate(rows))
        pages.append(f"<table><caption>{_escaped(caption)}</caption>{''.join(lines)}</table>")
    return {"text/plain": "\n\n".join(texts), "text/html": f"<div class='tex2jax_ignore'>{''.join(pages)}</div>"}


def _html_row(cells: Sequence[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escaped(cell)}</{tag}>' for cell in cells)}</tr>"


def _escaped(text: str) -> str:
    """A notebook would take what lies between dollar signs for a formula."""
    return html.escape(text).replace("$", "<span>$</span>")


def _fields(result: Any) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}


def _short(value: object) -> str:
    if dataclasses.is_dataclass(value):
        value = _fields(value)
    if isinstance(value, Mapping):
        text = ", ".join(f"{key} {_short(inner)}" for key, inner in list(value.items())[:_ROWS])
    elif isinstance(value, tuple | list):
        text = ", ".join(map(_short, value[:_ROWS]))
    else:
        text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"
