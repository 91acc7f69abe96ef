"""Write the reference pages from the code: `python docs/reference/generate.py`. A test checks that they are current."""

import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path
from typing import get_args

import click
from sphinx.pycode import ModuleAnalyzer

import layertap
from layertap.cli.commands import FLAGS, commands
from layertap.running.encoder import EncoderFlags
from layertap_engine.config.declare import Argument, PythonOnly, dashed

NOTICE = "<!-- generate.py writes this page from the code. To change it, edit the code and run `make docs`. -->"
CLASSES = ("Store", "Features", "Encoder", "Vectorizer", "InputError", "LayertapError")
CHOICES = sorted(
    f"--{dashed(one.name)} {value}"
    for flags in FLAGS.values()
    for one in flags.declared.values()
    for value in get_args(one.choices)
)
CODE = re.compile(rf"(?<![\w-])({'|'.join(CHOICES[::-1])}|--[a-z][a-z-]*[a-z]|-o)\b|(^|(?<=\. ))[a-z][\w-]*(?= )")
"""A flag with or without one of its values, or a name that begins a sentence in lower case."""


def prose(text):
    """Turn help or a docstring into Markdown: names become code, and nothing else is taken for markup."""
    pieces = re.split(r"(`[^`]*`)", text)
    for place in range(0, len(pieces), 2):
        escaped = re.sub(r"([*<\[\]])", r"\\\1", pieces[place])
        pieces[place] = CODE.sub(r"`\g<0>`", escaped)
    return "".join(pieces)


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(
        f"| {' | '.join(' '.join(cell.split()).replace('|', chr(92) + '|') for cell in row)} |" for row in lines
    )


def paragraphs(docstring):
    """Yield the parts of a docstring. click marks example commands with a backspace, and `Args:` starts a table."""
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        if paragraph.startswith("\b"):
            yield f"```sh{paragraph[1:]}\n```"
        elif paragraph.startswith("Args:"):
            arguments = re.findall(r"^(\w+): (.*(?:\n .*)*)", textwrap.dedent(paragraph.removeprefix("Args:")), re.M)
            yield table(["Argument", "Meaning"], [[f"`{name}`", prose(text)] for name, text in arguments])
        elif paragraph:
            yield prose(paragraph)


# Commands


def flag_row(declared, option):
    """Return a flag as it is typed, and its help together with its choices and its default."""
    value = "" if option.is_flag or declared.choices else f" {option.make_metavar(click.Context(commands))}"
    parts = [prose(option.help)]
    if declared.choices:
        parts.append(f"Choices: {', '.join(f'`{one}`' for one in get_args(declared.choices))}.")
    defaults = declared.default if isinstance(declared.default, tuple) else [declared.default]
    if declared.is_required:
        parts.append("Required.")
    elif shown := ", ".join(f"`{one}`" for one in defaults if one is not None and one is not False):
        parts.append(f"Default: {shown}.")
    return f"`{', '.join(option.opts)}{value}`", " ".join(parts)


def flag_rows(function):
    """Return the table row of each of a command's flags, by its keyword."""
    declared, parameters = FLAGS[function].declared, commands.commands[dashed(function)].params
    options = [one for one in parameters if isinstance(one, click.Option) and one.name in declared]
    return {option.name: flag_row(declared[option.name], option) for option in options}


def command_section(function, listed):
    """`listed` has the command under which each row already stands. This adds the rows that are new here."""
    command, declared, rows = commands.commands[dashed(function)], FLAGS[function].declared, flag_rows(function)
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    yield f"## layertap {command.name}"
    yield f"```text\nlayertap {command.name} {usage}\n```"
    yield from paragraphs(command.help)
    homes = {name: listed.setdefault(row, command.name) for name, row in rows.items()}
    own = [name for name in rows if homes[name] == command.name]
    groups = list(dict.fromkeys(declared[name].group for name in own))
    has_sections = len(own) > 25 and len(groups) > 2
    for group in groups if has_sections else [None] * bool(own):
        if group:
            yield f"**{group}**"
        yield table(["Flag", "Meaning"], [rows[name] for name in own if group in (None, declared[name].group)])
    if elsewhere := dict.fromkeys(home for home in homes.values() if home != command.name):
        yield "It also takes these flags, which mean the same as in another command:"
        flags = {home: [f"`--{dashed(name)}`" for name in rows if homes[name] == home] for home in elsewhere}
        yield "\n".join(f"- As in [`{home}`](#layertap-{home}): {', '.join(flags[home])}" for home in elsewhere)


def commands_page():
    yield "# Commands"
    yield NOTICE
    yield (
        "This page lists every command and every flag, as `layertap COMMAND --help` does. Each command is also a "
        "[Python function](python.md). With `--json`, any command prints its result as one JSON object."
    )
    names = [dashed(function) for function in FLAGS]
    summaries = [[f"[`{name}`](#layertap-{name})", next(paragraphs(commands.commands[name].help))] for name in names]
    yield table(["Command", "Purpose"], summaries)
    listed = {}
    for function in FLAGS:
        yield from command_section(function, listed)


# Python


def type_name(annotation):
    """Spell a type without the modules that its names come from."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"(\w+\.)+(?=\w)", "", text).replace("NoneType", "None")
    return re.sub(r"(ndarray|NDArray)\[(?:[^\[\]]|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*\]", "ndarray", text)


def signature(name, function, *, takes_flags=False):
    """Show a call without its arguments' types. With `takes_flags`, the keyword-only arguments become `**flags`."""
    whole = inspect.signature(function)
    kept = [one.replace(annotation=one.empty) for one in whole.parameters.values() if one.name != "self"]
    if takes_flags:
        kept = [one for one in kept if one.kind != one.KEYWORD_ONLY]
        kept.append(inspect.Parameter("flags", inspect.Parameter.VAR_KEYWORD))
    returns = "" if whole.return_annotation in (None, whole.empty) else f" -> {type_name(whole.return_annotation)}"
    call = f"{name}{inspect.Signature(kept)}{returns}"
    return f"```text\n{textwrap.fill(call, 80, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def without_arguments(docstring):
    return paragraphs(docstring.partition("\n\nArgs:")[0])


def function_section(name):
    function = getattr(layertap, name)
    yield f"### layertap.{name}"
    yield signature(name, function, takes_flags=name in FLAGS)
    yield from without_arguments(function.__doc__)
    if name in FLAGS:
        own = [one for one in FLAGS[name].declared.values() if isinstance(one.flag, Argument | PythonOnly)]
        if own:
            yield table(["Argument", "Meaning"], [[f"`{one.name}`", prose(one.flag.help)] for one in own])
        yield f"The other keywords are the flags of [`layertap {dashed(name)}`](commands.md#layertap-{dashed(name)})."


def class_section(name):
    cls = getattr(layertap, name)
    yield f"### layertap.{name}"
    yield from paragraphs(cls.__doc__)
    if name == "Encoder":
        yield signature(name, cls.__init__, takes_flags=True)
        keywords = ", ".join(f"`{one}`" for one in EncoderFlags.declared if one != "model")
        yield f"Its keywords are these flags of [`layertap extract`](commands.md#layertap-extract): {keywords}."
    elif name == "Vectorizer":
        yield signature(name, cls.__init__)
        yield (
            "`combine` says how several layers become one vector. The other keywords are flags of "
            "[`layertap extract`](commands.md#layertap-extract)."
        )
    if rows := list(property_rows(cls)):
        yield table(["Attribute", "Type", "Meaning"], rows)
    for member, method in public_members(cls):
        if inspect.isfunction(method):
            yield f"#### {name}.{member}"
            yield signature(member, method)
            yield from paragraphs(method.__doc__)


def public_members(cls):
    return [(name, member) for name, member in vars(cls).items() if not name.startswith("_") and name != "sheet"]


def property_rows(cls):
    for name, member in public_members(cls):
        if isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            yield f"`{name}`", f"`{type_name(getter.__annotations__['return'])}`", prose(member.__doc__ or "")


def python_page():
    yield "# Python functions and classes"
    yield NOTICE
    yield (
        "[Using layertap from Python](../python.md) has examples. A flag becomes a keyword with underscores for its "
        "dashes, so `--max-length 128` is `max_length=128`. A flag that can be repeated takes a list. "
        "[Result classes](result-classes.md) describes what the functions return."
    )
    yield "## Functions"
    for name in ["open", *FLAGS]:
        yield from function_section(name)
    yield "## Classes"
    for name in CLASSES:
        yield from class_section(name)


def results_page():
    yield "# Result classes"
    yield NOTICE
    yield "The [functions](python.md) return these frozen dataclasses. With `--json`, a command prints the same fields."
    yield (
        "A table explains the fields that need it. One that is named like a flag records that flag's value, and "
        "one that ends in `_interval` is the 95% confidence interval of the score that it is named after."
    )
    for name in layertap.__all__:
        cls = getattr(layertap, name)
        if name in CLASSES or not dataclasses.is_dataclass(cls):
            continue
        comments = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
        yield f"## {name}"
        if not cls.__doc__.startswith(f"{name}("):  # a dataclass without a docstring is given its signature as one
            yield from paragraphs(cls.__doc__)
        rows = [
            (f"`{field.name}`", f"`{type_name(field.type)}`", prose(" ".join(comments.get((name, field.name), ""))))
            for field in dataclasses.fields(cls)
        ]
        rows += property_rows(cls)
        yield f"Fields: {', '.join(row[0] for row in rows)}."
        if explained := [row for row in rows if row[2]]:
            yield table(["Field", "Type", "Meaning"], explained)
        for member, method in public_members(cls):
            if inspect.isfunction(method):
                yield f"`{member}()`: {' '.join(paragraphs(method.__doc__))}"


def pages():
    """Return the text of each page, by its path."""
    parts = {"commands.md": commands_page(), "python.md": python_page(), "result-classes.md": results_page()}
    return {Path(__file__).with_name(name): "\n\n".join(own) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
