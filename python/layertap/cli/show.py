"""What the commands share to print their results."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import click

import layertap
from layertap_engine.system.errors import printable

ISOTROPIC = 0.005


def show_json(result: Any) -> None:
    from layertap.output.serialise import to_json

    click.echo(to_json(result))


def show_path(path: object, as_json: bool) -> None:
    show_json({"path": str(path)}) if as_json else say(str(path))


def decimal(value: float | None, places: int = 3) -> str:
    return "-" if value is None else f"{value:z.{places}f}"


def split_sizes(sizes: "layertap.Sizes", folds: int = 1) -> str:
    if folds > 1:
        return f"{sizes.test:,} tested in {folds} folds, each with about {sizes.train:,} train and {sizes.dev:,} dev"
    return f"{sizes.train:,} train, {sizes.dev:,} dev, {sizes.test:,} test"


def within(value: float, interval: tuple[float, float]) -> str:
    """The bounds are rounded outwards, so that they never meet."""
    low, high = math.floor(1000 * interval[0]) / 1000, math.ceil(1000 * interval[1]) / 1000
    return f"{value:z.4f} [{low:z.3f}, {high:z.3f}]"


def say(text: str = "") -> None:
    """Print a line. A user's text may be in it, so only the line breaks at its ends are kept."""
    line = text.strip("\n")
    click.echo(text.replace(line, printable(line)))


def table(rows: Iterable[Sequence[str]], alignments: str) -> None:
    """Cells are never wrapped or cut, so that a table survives a narrow terminal and a pipe."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True))
        click.echo("  ".join(cells).rstrip())
