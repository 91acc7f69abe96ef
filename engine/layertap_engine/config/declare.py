"""Declare each flag once, as an annotated field with its type, default and help.

A command's flags are the fields of one class. That class's signature becomes the public function's (see `takes`) and
the options of the command (see `layertap.cli.options`). Commands share flags by inheriting them.
"""

import dataclasses
import functools
import inspect
import numbers
import os
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    Union,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

from layertap_engine.system.errors import InputError, check_utf8
from .choices import Inputs, PathLike, check_choice, check_whole

Parameters = ParamSpec("Parameters")
Declared = TypeVar("Declared", bound="Flags")
Instance = TypeVar("Instance")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Flag:
    """What a field's type and default do not say about it. Write `name: Annotated[int, Flag("Help.")] = 3`."""

    help: str
    metavar: str | None = None
    """What stands for the value in `--help`."""
    minimum: int | None = 1
    """The lowest value of a whole number."""
    several: bool = False
    """Whether the option can be repeated to give a list. One whose default is a tuple always can."""
    may_be_empty: bool = False
    """Whether an empty string is allowed."""


class Argument(Flag):
    """A value that the command takes by position. If its metavar ends in "...", the command takes several."""


class PythonOnly(Flag):
    """A keyword of the function that the command does not have."""


@dataclass(frozen=True)
class Declaration:
    """All that is known about one field of a `Flags` class."""

    name: str
    type: Any
    default: Any
    flag: Flag
    group: str
    """The heading under which `--help` lists it."""

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @functools.cached_property
    def types(self) -> tuple[Any, ...]:
        """The alternatives in its type."""
        return get_args(self.type) if get_origin(self.type) in {Union, UnionType} else (self.type,)

    @functools.cached_property
    def choices(self) -> Any:
        """Its `Literal` type, if it has one."""
        return next((one for one in self.types if get_origin(one) is Literal), None)

    @property
    def is_whole_number(self) -> bool:
        return self.types in ((int,), (int, NoneType))

    @property
    def is_corpus(self) -> bool:
        return set(get_args(Inputs)) <= set(self.types)

    def checked(self, value: Any) -> Any:
        """Return the value to use, or raise an `InputError`. Where None is not a value, it stands for the default."""
        if value is None and NoneType in self.types:
            return None
        if value is None and not self.is_required:
            return self.default
        option = dashed(self.name)
        if value is None:
            raise InputError(f"The argument `{self.name}` cannot be None. {self.flag.help}")
        if self.types == (bool,) and value not in (True, False):
            raise InputError(f"--{option} cannot be {value!r}. Give True or False.")
        if self.types == (float,) and not isinstance(value, numbers.Real):
            raise InputError(f"--{option} cannot be {value!r}. Give a number.")
        if not self.is_corpus:  # a corpus's files may have any names, and its texts are checked as they are read
            for text in _texts_in(value):
                check_utf8(f"--{option}" if type(self.flag) is Flag else f"The {self.name}", text)
        if self.choices:
            check_choice(option, value, self.choices)
        if self.types == (str, NoneType) and not (isinstance(value, str) and (value or self.flag.may_be_empty)):
            raise InputError(f"--{option} cannot be {value!r}. Give a string that is not empty, or leave it out.")
        return check_whole(option, value, self.flag.minimum) if self.is_whole_number else value


def _texts_in(value: object) -> Iterator[PathLike]:
    if isinstance(value, str | os.PathLike):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def dashed(name: str) -> str:
    """Spell a keyword as the command line does."""
    return name.replace("_", "-")


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Flags:
    """The checked values of one call. Every subclass is a frozen dataclass whose fields are keyword-only by default."""

    declared: ClassVar[dict[str, Declaration]] = {}
    """The class's flags, with its own before those of its bases."""

    def __init_subclass__(cls, group: str = "Options") -> None:
        """`group` is the heading in `--help` for the flags that this class is the first to declare."""
        dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)
        fields = {field.name: field for field in dataclasses.fields(cast(Any, cls)) if field.init}
        inherited = [one for base in cls.__bases__ for one in cast(type[Flags], base).declared.values()]
        groups = {one.name: one.group for one in reversed(inherited)}
        cls.declared = {}
        for name in [*(name for name in fields if name not in groups), *(one.name for one in inherited)]:
            if name in fields:
                kind, flag = get_args(fields[name].type)
                cls.declared[name] = Declaration(name, kind, fields[name].default, flag, groups.get(name, group))

    def __new__(cls, *positional: Any, **keywords: Any) -> Self:
        """Remember which flags the caller gave. A flag that is given may overrule a recipe, even at its default."""
        flags = super().__new__(cls)
        vars(flags)["_given"] = dict(zip(cast(Any, cls).__match_args__, positional, strict=False)) | keywords
        return flags

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            vars(self)[name] = self.declared[name].checked(value)

    @property
    def given(self) -> Mapping[str, Any]:
        """The flags that the caller gave, as they were given."""
        return cast(Mapping[str, Any], vars(self)["_given"])

    def is_given(self, name: str) -> bool:
        return self.given.get(name) is not None

    @classmethod
    def of(cls, other: "Flags", **changes: Any) -> Self:
        """Take over the flags that were given to `other` and that this class has too, and then apply the `changes`."""
        return cls(**{name: value for name, value in other.given.items() if name in cls.declared} | changes)

    def but(self, **changes: Any) -> Self:
        """Return a copy with some values changed."""
        return self.of(self, **changes)

    def changed(self, names: Iterable[str]) -> list[str]:
        """Return those of the named flags whose value is not their default, as the command line spells them."""

        def is_default(value: object, default: object) -> bool:  # the value may be an array or a table
            is_comparable = isinstance(value, Hashable | list | dict | set)
            return value is None or (is_comparable and (value or None) == (default or None))

        return [dashed(name) for name in names if not is_default(getattr(self, name), self.declared[name].default)]


def takes(
    flags: Callable[Parameters, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[Parameters, Result]]:
    """Turn `function(flags)` into a public function whose parameters are the fields of the class `flags`.

    Type checkers, `inspect.signature` and `help` all show those parameters.
    """

    def decorate(function: Callable[[Declared], Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def public(*positional: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            _check_call(public, *positional, **keywords)
            return function(flags(*positional, **keywords))

        _describe(public, cast(type[Flags], flags))
        return public

    return decorate


def method_takes(
    flags: Callable[Parameters, Declared],
) -> Callable[[Callable[[Instance, Declared], Result]], Callable[Concatenate[Instance, Parameters], Result]]:
    """Do for a method what `takes` does for a function."""

    def decorate(method: Callable[[Instance, Declared], Result]) -> Callable[Concatenate[Instance, Parameters], Result]:
        @functools.wraps(method)
        def public(self: Instance, /, *positional: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            _check_call(public, self, *positional, **keywords)
            return method(self, flags(*positional, **keywords))

        _describe(public, cast(type[Flags], flags))
        return public

    return decorate


def _check_call(function: Any, /, *positional: Any, **keywords: Any) -> None:
    """Raise the `TypeError` of a wrong call under the public function's name, and not that of its flags."""
    try:
        function.__signature__.bind(*positional, **keywords)
    except TypeError as error:
        raise TypeError(f"{function.__qualname__}(): {error}") from None


def _describe(function: Any, flags: type[Flags]) -> None:
    """Replace the function's last parameter by the flags, in its signature and in its docstring."""
    own, fields = inspect.signature(function), inspect.signature(flags.__init__).parameters
    positional = cast(Any, flags).__match_args__
    names = [*positional, *(name for name in flags.declared if name not in positional)]
    parameters = [fields[name].replace(annotation=flags.declared[name].type) for name in names]
    function.__signature__ = own.replace(parameters=[*list(own.parameters.values())[:-1], *parameters])
    function.__doc__ = with_arguments(function.__doc__, {name: flags.declared[name].flag.help for name in names})


def with_arguments(docstring: str | None, helps: Mapping[str, str]) -> str:
    """Return the docstring, followed by the help of each argument."""
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    lines = [textwrap.fill(f"{name}: {text}", 100, **indents) for name, text in helps.items()]
    return "\n".join([inspect.cleandoc(docstring or ""), "", "Args:", *lines])
