"""Make a command's options from its declared flags."""

import logging
from collections.abc import Callable
from typing import Any, get_args

import click

from layertap_engine.config.declare import Flag, Flags, dashed
from layertap_engine.system.errors import log


def command(flags: type[Flags], name: str | None = None) -> Callable[[Callable[..., Any]], click.Command]:
    options = [_option(keyword, declared) for keyword, declared in flags.declared.items() if declared.in_cli]
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
    return click.command(name, params=[*options, as_json])


def _option(name: str, declared: Flag) -> click.Option:
    settings: dict[str, Any] = {"required": True} if declared.required else {"default": declared.default}
    settings |= {"metavar": declared.metavar, "help": declared.help, "callback": _hush if name == "quiet" else None}
    if declared.choices:
        settings["type"] = click.Choice(get_args(declared.choices), case_sensitive=False)
    elif declared.is_whole:
        settings |= {"type": int, "metavar": "N"}
    elif declared.types == (float,):
        settings["type"] = float
    elif declared.types == (bool,):
        settings["is_flag"] = True
    elif isinstance(declared.default, tuple):
        settings |= {"multiple": True, "help": f"{declared.help} Repeatable."}
    return click.Option([*["-o"] * (name == "output"), f"--{dashed(name)}"], **settings)


def _hush(context: click.Context, option: click.Parameter, quiet: bool) -> bool:
    if quiet:
        log.setLevel(logging.WARNING)
    return quiet
