"""Make a command's options from its declared flags."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, get_args

import click

from layertap_engine.config.declare import Flag, Flags, dashed
from layertap_engine.storage.locations import locate
from layertap_engine.system.errors import log


class _Once(click.Option):
    """click would keep the last of several values, and drop the others without a word."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        parser.add_option(obj=self, opts=self.opts, dest=self.name, action="append")

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> Any:
        if isinstance(given := opts.get(name := str(self.name)), list):
            opts = {name: given[0] if len(set(given)) == 1 else self.several(given, ctx)}
        return super().consume_value(ctx, opts)

    def several(self, values: list[str], ctx: click.Context) -> list[str]:
        raise click.UsageError(
            f"{self.opts[-1]} is given {len(values)} times ({', '.join(map(ascii, values)):.200}). Give it once.", ctx
        )


class _Several(_Once):
    """Several files make one corpus, several stores are read as one, and several columns each count."""

    def several(self, values: list[str], ctx: click.Context) -> list[str]:
        return values

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if not isinstance(value, list):
            return super().type_cast_value(ctx, value)
        return value if self.metavar == "COLUMN" else list(map(locate, value))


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
    elif declared.is_corpus or declared.several:
        settings["help"] = f"{declared.help} Repeatable."
    single = _Several if declared.is_corpus or declared.several else _Once
    kind = click.Option if settings.keys() & {"is_flag", "multiple"} else single
    return kind([*["-o"] * (name == "output"), f"--{dashed(name)}"], hidden=declared.hidden, **settings)


def _hush(context: click.Context, option: click.Parameter, quiet: bool) -> bool:
    if quiet:
        log.setLevel(logging.WARNING)
    return quiet
