"""Give every section of the report a heading and a file name of its own."""

import re
from collections.abc import Sequence
from dataclasses import replace

from layertap.output.sheet import Sheet, distinct
from layertap.output.text import cell_text

_MAX_STEM_CHARACTERS = 50


def with_distinct_titles(sheets: Sequence[Sheet]) -> list[Sheet]:
    """Extend the titles that several sheets share by the facts in which they differ, or else by a number."""
    titles = []
    for sheet in sheets:
        namesakes = [other for other in sheets if other.title == sheet.title]
        titles.append(" · ".join([sheet.title, *_telling_facts(sheet, namesakes)]))
    return [replace(sheet, title=title) for sheet, title in zip(sheets, distinct(titles), strict=True)]


def _telling_facts(sheet: Sheet, others: Sequence[Sheet]) -> list[str]:
    """Return as many of the sheet's facts, from the first on, as it takes to tell it from the others."""
    telling = []
    for name, value in sheet.facts.items():
        alike = [other for other in others if other.facts.get(name) == value]
        if len(alike) < len(others):
            telling.append(f"{name}: {cell_text(value)}")
        others = alike
    return telling


def file_stem(number: int, title: str) -> str:
    """Return a file name without a suffix. The number keeps it unique, since the title is cut and simplified."""
    return "-".join([f"{number:02}", *re.findall(r"\w+", title.lower()[:_MAX_STEM_CHARACTERS])])
