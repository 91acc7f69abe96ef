"""Declare a flag once, with its type, default and help.

A public function's signature refers to those defaults. Its docstring, its checks and its command are made from the
same declaration.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    Union,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

from layertap_engine.system.errors import check_utf8
from .choices import Inputs, PathLike, check_choice, check_whole

Function = TypeVar("Function", bound=Callable[..., Any])


class Flag(NamedTuple):
    default: Any
    help: str
    metavar: str | None = None
    least: int | None = 1
    """For a whole number."""
    required: bool = False
    in_cli: bool = True
    hidden: bool = False
    """Taken, for programs written against an earlier release, but left out of --help."""
    several: bool = False
    """Whether repeating it gives a list."""
    may_be_empty: bool = False
    """Whether an empty text is a value of its own, and not the default."""
    types: tuple[Any, ...] = ()
    """The alternatives in its annotation."""

    @property
    def choices(self) -> Any:
        """Its `Literal` type, if it has one."""
        return next((one for one in self.types if get_origin(one) is Literal), None)

    @property
    def is_whole(self) -> bool:
        return self.types in ((int,), (int, NoneType))

    @property
    def is_corpus(self) -> bool:
        return set(get_args(Inputs)) <= set(self.types)

    def checked(self, name: str, value: Any) -> Any:
        """None stands for the default. So does a false value for an optional name or choice."""
        if NoneType in self.types and not (self.may_be_empty and value == ""):
            if value is None or (
                isinstance(value, str | int) and not value and (self.choices or self.types == (str, NoneType))
            ):
                return None
        elif value is None and not self.required:
            return self.default
        if not self.is_corpus:  # its files may have any names, and its texts are checked as they are read
            for text in _texts_in(value):
                check_utf8(f"--{dashed(name)}" if self.in_cli else f"The {name}", text)
        if self.choices:
            check_choice(dashed(name), value, self.choices)
        return check_whole(dashed(name), value, self.least) if self.is_whole else value


def _texts_in(value: object) -> Iterator[PathLike]:
    if isinstance(value, str | os.PathLike):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def flag(default: object, help: str, metavar: str | None = None, **rest: Any) -> Any:
    """One whose default is a tuple can be repeated."""
    return Flag(default, help, metavar, **rest)


def argument(help: str) -> Any:
    """A function's argument that its command takes by position, or not at all."""
    return Flag(None, help, in_cli=False)


def like(other: type["Flags"], help: str = "", **changes: Any) -> Any:
    """The flag of the same name in `other`."""
    return lambda name: other.declared[name]._replace(help=help or other.declared[name].help, **changes)


def dashed(name: str) -> str:
    return name.replace("_", "-")


class _Default(str):
    """A default that can be told from the same text, given on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Flags:
    """A subclass declares some flags, and reads as their defaults. An instance holds a call's values, checked."""

    declared: ClassVar[dict[str, Flag]] = {}
    """A class's own come first, and then those of its bases."""

    def __init_subclass__(cls, omit: Collection[str] = (), marked: bool = False) -> None:
        """With `marked`, a flag `is_given` even if its value is the default's text."""
        cls.declared = {}
        for name, hint in inspect.get_annotations(cls).items():
            declared = vars(cls)[name](name) if callable(vars(cls)[name]) else vars(cls)[name]
            is_union = get_origin(hint) in {Union, UnionType}
            cls.declared[name] = declared._replace(types=get_args(hint) if is_union else (hint,))
            setattr(cls, name, declared.default)
        for base in cast(tuple[type[Flags], ...], cls.__bases__):
            cls.declared |= {name: one for name, one in base.declared.items() if name not in {*cls.declared, *omit}}
        for name, one in cls.declared.items():
            if marked and isinstance(one.default, str):
                setattr(cls, name, _Default(one.default))

    def __init__(self, **values: Any) -> None:
        plain = {name: str(value) if isinstance(value, _Default) else value for name, value in values.items()}
        vars(self).update({name: self.declared[name].checked(name, value) for name, value in plain.items()})
        self._spelt = {name for name, value in values.items() if type(value) is str}

    def is_given(self, name: str) -> bool:
        return name in self._spelt or bool(self.changed([name]))

    @classmethod
    def of(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        """From those of the `values` that it declares: a function's `locals()`, or other flags' `vars()`."""
        return cls(**{name: value for name, value in values.items() if name in cls.declared} | changes)

    def but(self, **changes: Any) -> Self:
        """A copy with some values changed. It knows which of the others were given."""
        copy = self.of(vars(self), **changes)
        copy._spelt &= {*self._spelt, *changes}
        return copy

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of the flags that have been given a value other than their default."""

        def is_default(value: object, default: object) -> bool:  # the value may be an array or a table
            return value is None or (
                isinstance(value, Hashable | list | dict | set) and (value or None) == (default or None)
            )

        return [dashed(name) for name in names if not is_default(getattr(self, name), self.declared[name].default)]


def takes(flags: type[Flags]) -> Callable[[Function], Function]:
    """End a function's docstring with the help of each of its arguments."""

    def document(function: Function) -> Function:
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Args:"]
        names = (name for name in inspect.signature(function).parameters if name != "self")
        for text in (f"{name}: {flags.declared[name].help}" for name in names):
            lines.append(textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8))
        function.__doc__ = "\n".join(lines)
        return function

    return document
