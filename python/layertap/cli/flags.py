"""Flags that several commands share. Each has the name and the default of the keyword in Python."""

from collections.abc import Callable
from typing import Any, get_args

import click

from layertap_engine.options import DEFAULT_MODEL, BackendName, Device, Precision

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def choice(flag: str, choices: object, help: str, *, optional: bool = False) -> Decorator:
    """A flag that takes the values of a `Literal` type. The first is the default, unless it is `optional`."""
    values = get_args(choices)
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, default=None if optional else values[0], help=help)


model = click.option("--model", default=DEFAULT_MODEL, metavar="ID|FOLDER", help="A Hugging Face id, or a folder.")
revision = click.option("--revision", metavar="REV", help="A branch, tag or commit of a hub model.")
layers = click.option(
    "--layers", default="all", metavar="LAYERS", help="all, 0,6,12, 9-12 or -1. Layer 0 is the embedding output."
)
precision = choice(
    "--precision", Precision, "fast: within 2e-3 of float32, stored as float16. exact: float32 throughout."
)
device = choice("--device", Device, "Where the model runs.")
backend = choice("--backend", BackendName, "What runs the model.")
threads = click.option("--threads", type=int, metavar="N", help="By default, every core that this process may use.")
where = click.option(
    "--where", multiple=True, metavar="COLUMN[=VALUE]", help="Only rows with this label or value. Repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
