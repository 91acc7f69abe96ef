"""Flags that several commands share. Each has the name and the default of the keyword in Python."""

import functools
import logging
from collections.abc import Callable
from typing import Any, get_args

import click

from layertap_engine.options import DEFAULT_MODEL, BackendName, Combine, InputFormat, Match, OnError, Precision

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def choice(flag: str, choices: object, help: str, *, optional: bool = False) -> Decorator:
    """A flag that takes the values of a `Literal` type. The first is the default, unless it is `optional`."""
    values = get_args(choices)
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, default=None if optional else values[0], help=help)


def seed(help: str) -> Decorator:
    return click.option("--seed", default=0, metavar="N", help=help)


def overwrite(help: str) -> Decorator:
    return click.option("--overwrite", is_flag=True, help=help)


def top(default: int, help: str) -> Decorator:
    return click.option("--top", default=default, metavar="N", help=help)


def ablate(help: str) -> Decorator:
    return click.option("--ablate", multiple=True, metavar="NAME", help=f"{help} Repeatable.")


def _all_of(*flags: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda so_far, flag: flag(so_far), reversed(flags), command)


def _hush(context: click.Context, flag: click.Parameter, quiet: bool) -> bool:
    if quiet:
        logging.getLogger("layertap").setLevel(logging.WARNING)
    return quiet


model = click.option("--model", default=DEFAULT_MODEL, metavar="ID|FOLDER", help="A Hugging Face id, or a folder.")
revision = click.option("--revision", metavar="REV", help="A branch, tag or commit of a hub model.")
layers = click.option(
    "--layers", default="all", metavar="LAYERS", help="all, 0,6,12, 9-12 or -1. Layer 0 is the embedding output."
)
SITES = "layer,attn_out,mlp_out,neurons"
sites = click.option("--sites", metavar="SITES", help=f"all, or some of {SITES}. By default the store's first.")
ABLATIONS = "position, order, context, weights, head-uniform:L.H or head-zero:L.H (blocks from 1, heads from 0)"
precision = choice(
    "--precision", Precision, "fast: within 2e-3 of float32, stored as float16. exact: float32 throughout."
)
device = click.option("--device", default="auto", metavar="auto|cpu|cuda[:0,1]", help="auto takes a GPU if it can.")
backend = choice("--backend", BackendName, "What runs the model.")
threads = click.option("--threads", type=int, metavar="N", help="By default, every core that this process may use.")
where = click.option(
    "--where", multiple=True, metavar="COLUMN[=VALUE]", help="Only rows with this label or value. Repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
combine = choice("--combine", Combine, "Make one vector of the layers. Otherwise each stands alone.", optional=True)
TRANSFORMS = (
    "zscore, center, abtt[:K] (removes K components, by default width/100), whiten[:K] (keeps K, by default all) "
    "or drop-rogue[:K] (zeroes K dimensions, by default 3)."
)
transform = click.option("--transform", metavar="NAME", help=f"Applied to each layer first: {TRANSFORMS}")
fit_on = click.option("--fit-on", metavar="STORE", help="Fit the transform on this store, not on all rows of its own.")
quiet = click.option("--quiet", is_flag=True, callback=_hush, help="Show no progress.")
no_vectors = click.option("--no-vectors", is_flag=True, help="Gather statistics without storing the vectors.")
match = choice("--match", Match, "When two spellings are one word. lemma needs a lemma column.")
min_count = click.option("--min-count", default=5, metavar="N", help="How often a word must occur to be measured.")
max_length = click.option(
    "--max-length", type=int, metavar="N", help="Tokens in one input, special ones too. At most the model's."
)
plot = click.option("--plot", metavar="FILE", help="Draw it, as PNG, SVG or PDF.")

text_column = click.option(
    "--text-column", metavar="NAME", help="By default, one called words, text, tokens or sentence."
)
pair_column = click.option("--pair-column", metavar="NAME", help="The second text of a sentence pair.")

reading = _all_of(
    choice("--input-format", InputFormat, "auto goes by the file's name and first lines."),
    click.option("--encoding", metavar="NAME", help="For input that is not UTF-8 and has no byte order mark."),
    choice("--on-error", OnError, "What to do with a bad record. A store lists those that were skipped."),
)
saving = _all_of(
    click.option("-o", "--output", metavar="FILE", help="Also save the result, as JSON for `report --results`."),
    plot,
    overwrite("Replace files that are already there."),
    quiet,
    as_json,
)
