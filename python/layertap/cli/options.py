"""Make a click command from a class of flags."""

import inspect
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, get_args

import click

from layertap_engine.config.declare import Argument, Declaration, Flags, PythonOnly, dashed
from layertap_engine.storage.locations import locate

_FIRST_GROUP = "Options"


class Command(click.Command):
    """A command whose help is the docstring of `flags`, and whose parameters are its fields.

    `run` is called with the flags that the user gave, and with whether they asked for JSON.
    """

    def __init__(self, name: str, flags: type[Flags], run: Callable[[dict[str, Any], bool], None]) -> None:
        parameters = [_parameter(one) for one in flags.declared.values() if not isinstance(one.flag, PythonOnly)]
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
        super().__init__(name, params=[*parameters, as_json], help=inspect.getdoc(flags))
        self._declared, self._run = flags.declared, run

    def invoke(self, ctx: click.Context) -> None:
        as_json = ctx.params.pop("as_json")
        given = {}
        for name, value in ctx.params.items():
            if self._declared[name].is_required or ctx.get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
                given[name] = value
        self._run(given, as_json)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options under the headings of their groups."""
        groups: dict[str, list[tuple[str, str]]] = {_FIRST_GROUP: []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (line := parameter.get_help_record(ctx)):
                declared = self._declared.get(str(parameter.name))
                groups.setdefault(declared.group if declared else _FIRST_GROUP, []).append(line)
        for heading, lines in groups.items():
            with formatter.section(heading):
                formatter.write_dl(lines)


def _parameter(declared: Declaration) -> click.Parameter:
    """Make the click argument or option for one flag."""
    name, flag = declared.name, declared.flag
    if isinstance(flag, Argument) and flag.metavar and flag.metavar.endswith("..."):
        return click.Argument(
            [name], nargs=-1, required=NoneType not in declared.types, type=locate, metavar=flag.metavar
        )
    if isinstance(flag, Argument):
        return click.Argument([name], required=NoneType not in declared.types, metavar=flag.metavar)

    spellings = ["-o", "--output"] if name == "output" else [f"--{dashed(name)}"]
    settings: dict[str, Any] = {"required": True} if declared.is_required else {"default": declared.default}
    settings |= {"metavar": flag.metavar, "help": flag.help}
    if declared.types == (bool,):
        return click.Option(spellings, is_flag=True, **settings)
    is_list = isinstance(declared.default, tuple)
    if is_list or declared.is_corpus or flag.several:
        settings["help"] += " Repeatable."
        return click.Option(spellings, multiple=True, **settings) if is_list else _OneOrSeveral(spellings, **settings)
    if declared.choices:
        settings["type"] = click.Choice(get_args(declared.choices), case_sensitive=False)
    elif declared.is_whole_number:
        settings |= {"type": int, "metavar": flag.metavar or "N"}
    elif declared.types == (float,):
        settings["type"] = float
    return _Once(spellings, **settings)


class _Once(click.Option):
    """An option that refuses two different values. click itself would silently keep the last."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        parser.add_option(obj=self, opts=self.opts, dest=self.name, action="append")

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> Any:
        name = str(self.name)
        given = opts.get(name)
        if isinstance(given, list):
            opts = {name: given[0] if len(set(given)) == 1 else self.several(given, ctx)}
        return super().consume_value(ctx, opts)

    def several(self, values: list[str], ctx: click.Context) -> list[str]:
        """Handle an option that was given with different values."""
        raise click.UsageError(
            f"{self.opts[-1]} is given {len(values)} times ({', '.join(map(ascii, values)):.200}). Give it once.", ctx
        )


class _OneOrSeveral(_Once):
    """An option that gives one value, or a list if it is repeated. The list holds columns, files or stores."""

    def several(self, values: list[str], ctx: click.Context) -> list[str]:
        return values

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if not isinstance(value, list):
            return super().type_cast_value(ctx, value)
        return value if self.metavar == "COLUMN" else list(map(locate, value))
